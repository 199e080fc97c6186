"""The `python` layer: caps frameworks from inside a job's process, by the plan in its environment.

`site/sitecustomize.py` loads this package into jobs, so it runs on Python 3.6 and imports no framework.
"""

import os
import sys

from . import caps, cupy, jax, pytorch, pytorch_entries, tensorflow, variables
from .imports import AfterImport

# A framework's module, and what to do to it. All are loaded now: an upgrade may replace the files later.
PATCHES = {
    "torch.cuda": pytorch.patch,
    "torch._ops": pytorch_entries.patch,
    "jaxlib.xla_client": jax.patch,
    "tensorflow.python.eager.context": tensorflow.patch_context,
    "tensorflow.python.client.pywrap_tf_session": tensorflow.patch_sessions,
    "tensorflow.python.training.server_lib": tensorflow.patch_servers,
    "tensorflow.python.framework.errors_impl": tensorflow.patch_errors,
    "cupy.cuda": cupy.patch,
}
FINDER = AfterImport(PATCHES)
_is_installed = False


def install() -> None:
    """Caps the frameworks that are imported, now or later. Once any copy of it has run, it does nothing."""
    global _is_installed
    if any(hasattr(finder, "shardguard_patches") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, FINDER)
    if _is_installed:  # and the program has since put back an earlier sys.meta_path
        return
    _is_installed = True
    caps.remembered.update(os.environ)
    variables.patch_setdefault()
    for name, patch in PATCHES.items():
        if sys.modules.get(name):
            patch(sys.modules[name])
