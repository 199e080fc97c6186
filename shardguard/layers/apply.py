"""The layers in use, together."""

from __future__ import annotations

from .. import plan as plans
from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from ..settings import LAYERS
from .layer import Enforcement
from .layer import Files as Files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..record import Edits
    from ..settings import Settings
    from .layer import Layer

BY_NAME: dict[str, Layer] = {
    name: __import__(name, globals(), fromlist=["LAYER"], level=1).LAYER for name in LAYERS
}


def suited(layers: Sequence[str], countable: Sequence[bool]) -> tuple[str, ...]:
    return tuple(name for name in layers if BY_NAME[name].suits(countable))


def avoid_preallocation(edits: Edits) -> None:
    """For a task that gets no cap here, and whose memory Slurm limits."""
    for framework in FRAMEWORKS:
        framework.avoid_preallocation(edits)


def _task(
    plan: plans.Plan, layers: Sequence[str], files: Files, expandable_segments: bool = False
) -> Enforcement:
    return Enforcement(plan, Target(plan.smallest_cap(), layers, expandable_segments), files)


def apply(edits: Edits, plan: plans.Plan, settings: Settings, files: Files) -> None:
    """Writes a plan into an environment."""
    task = _task(plan, settings.layers, files, settings.expandable_segments)
    cap = task.target.cap
    edits.set("SHARDGUARD_FRACTION", cap.text)
    edits.set("SHARDGUARD_LIMIT_MB", str(cap.mib) if cap.mib else None)
    edits.set(plans.VARIABLE, plan.encode())
    for name in settings.layers:
        BY_NAME[name].apply(edits, task)


class Audit:
    """Whether an environment still holds one program to its cap, after whatever a script has done to it."""

    def __init__(self, program: str) -> None:
        self.program = program
        self.layers: list[str] = []  # those that hold it now; none where the cap is undone
        self.changes: list[str] = []  # what has undone the others


def audit(env: Mapping[str, str], plan: plans.Plan, layers: Sequence[str], files: Files) -> list[Audit]:
    """Covers only the programs that these layers hold at a launch."""
    task = _task(plan, layers, files)
    found = {framework.name: Audit(framework.name) for framework in FRAMEWORKS}
    for name in layers:
        for program, cause in BY_NAME[name].audit(env, task).items():
            own = found.setdefault(program, Audit(program))
            if not cause:
                own.layers.append(name)
            elif cause not in own.changes:
                own.changes.append(cause)
    return [own for own in found.values() if own.layers or own.changes]
