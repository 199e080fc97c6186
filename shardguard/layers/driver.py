"""The `driver` layer: preloads the library in `guard/`, which holds a job's processes to one budget."""

from __future__ import annotations

from .. import plan, record
from ..frameworks.table import FRAMEWORKS
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..frameworks.target import Target
    from ..record import Edits
    from .layer import Coverage, Task

PROGRAMS = [*(framework.name for framework in FRAMEWORKS), "other CUDA programs"]


class Driver(Layer):
    def suits(self, countable: Sequence[bool]) -> bool:
        return any(countable)

    def announce(self, target: Target) -> None:
        target.has_guard = True

    def apply(self, edits: Edits, task: Task) -> None:
        edits.prepend("LD_PRELOAD", task.files.guard)
        edits.set(plan.LEDGER, task.files.ledger or None)

    def describe(self, coverage: Coverage) -> None:
        coverage.together = "CUDA programs"

    def audit(self, env: Mapping[str, str], task: Task) -> dict[str, str]:
        library = record.written(env).get("LD_PRELOAD") or task.files.guard
        if library not in env.get("LD_PRELOAD", "").replace(" ", ":").split(":"):
            return dict.fromkeys(PROGRAMS, "LD_PRELOAD has lost the library")
        unset = (f"{name} is unset" for name in (plan.VARIABLE, plan.LEDGER) if name not in env)
        return dict.fromkeys(PROGRAMS, next(unset, ""))


LAYER = Driver()
