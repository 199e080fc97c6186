"""The `driver` layer: preloads the library in `guard/`, which holds a job's processes to one budget.

The library also carries the layers from each process to the next.
"""

from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from ..plan import LEDGER
from ..record import preloads_library
from .files import Files

PROGRAMS = [*(framework.name for framework in FRAMEWORKS), "other CUDA programs"]


def apply(target: Target, files: Files) -> None:
    target.prepend("LD_PRELOAD", files.guard)
    target.set(LEDGER, files.ledger or None)


def audit(target: Target, files: Files) -> dict[str, str]:
    """The library carries itself on, but not through a setuid program or into a container without it."""
    cause = "" if preloads_library(target.env) else "this process was started without the library"
    return dict.fromkeys(PROGRAMS, cause)
