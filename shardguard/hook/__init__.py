"""The `python` layer: caps frameworks from inside a job's process, by the plan in its environment.

`site/sitecustomize.py` loads this package into jobs, so it runs on Python 3.6 and imports no framework.
"""

import sys

from . import cupy, jax, pytorch, tensorflow, variables
from .imports import AfterImport

# What to do to each of these modules once it has been run.
PATCHES = {
    "torch.cuda": pytorch.patch,
    "jaxlib.xla_client": jax.patch,
    "tensorflow.python.eager.context": tensorflow.patch_context,
    "tensorflow.python.client.pywrap_tf_session": tensorflow.patch_sessions,
    "tensorflow.python.training.server_lib": tensorflow.patch_servers,
    "cupy.cuda": cupy.patch,
}


def install() -> None:
    """Caps the frameworks that are imported, now or later. Once any copy of it has run, it does nothing."""
    if any(hasattr(finder, "shardguard_patches") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, AfterImport(PATCHES))
    variables.patch_setdefault()
    for name, patch in PATCHES.items():
        if sys.modules.get(name):
            patch(sys.modules[name])
