"""The `python` layer: caps frameworks from inside a job's process, by the plan in its environment.

`site/sitecustomize.py` loads this package into jobs, so it runs on Python 3.6 and imports no framework.
"""

import sys

from ..frameworks.table import FRAMEWORKS
from . import caps, variables
from .imports import AfterImport

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .imports import Patch


def _function(name: str) -> "Patch":
    """'hook.jax.patch', from the top of this package under whatever name it was loaded."""
    module, _, function = name.rpartition(".")
    found: "Patch" = getattr(__import__(module, globals(), fromlist=[function], level=2), function)
    return found


# All are loaded now: an upgrade may replace the files while the job runs.
PATCHES = {module: _function(name) for each in FRAMEWORKS for module, name in each.patches.items()}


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
    caps.remember_environment()
    variables.patch_setdefault()
    for name, patch in PATCHES.items():
        if sys.modules.get(name):
            patch(sys.modules[name])
