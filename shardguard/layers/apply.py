"""Writes a plan into an environment, by each layer in use."""

from __future__ import annotations

from .. import plan as plans
from . import cupy, jax, julia, paddle, pytorch, tensorflow
from .target import Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from ..settings import Settings

FRAMEWORKS = (pytorch, jax, cupy, tensorflow, paddle, julia)


class Files:
    """Where the layers' files are on this node."""

    def __init__(self, package: str, guard: str = "", ledger: str = "") -> None:
        self.hook = package + "/hook/site"
        self.guard = guard
        self.ledger = ledger  # "" where root could not make one


def apply(edits: Edits, plan: plans.Plan, settings: Settings, files: Files) -> None:
    cap = plan.smallest_cap()
    edits.set("SHARDGUARD_FRACTION", cap.text)
    edits.set("SHARDGUARD_LIMIT_MB", str(cap.mib) if cap.mib else None)
    edits.set(plans.VARIABLE, plan.encode())
    if "env" in settings.layers:
        target = Target(cap, settings.layers, settings.expandable_segments)
        for framework in FRAMEWORKS:
            framework.apply(edits, target)
    if "python" in settings.layers:
        edits.prepend("PYTHONPATH", files.hook)
    if "driver" in settings.layers:
        edits.prepend("LD_PRELOAD", files.guard)
        edits.set("SHARDGUARD_LEDGER", files.ledger or None)
