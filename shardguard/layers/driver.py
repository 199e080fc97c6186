"""The `driver` layer: preloads the library in `guard/`, which holds a job's processes to one budget.

The library also carries the layers from each process to the next.
"""

from __future__ import annotations

from .. import plan, record
from ..frameworks.table import FRAMEWORKS
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..frameworks.target import Target
    from ..record import Edits
    from .layer import Task

PROGRAMS = [*(framework.name for framework in FRAMEWORKS), "other CUDA programs"]


class Driver(Layer):
    holds_job_together = True

    def suits(self, countable: Sequence[bool]) -> bool:
        return any(countable)

    def announce(self, target: Target) -> None:
        target.has_guard = True

    def apply(self, edits: Edits, task: Task) -> None:
        edits.prepend("LD_PRELOAD", task.files.guard)
        edits.set(plan.LEDGER, task.files.ledger or None)

    def audit(self, env: Mapping[str, str], task: Task) -> dict[str, str]:
        """The library carries itself on, but not through a setuid program or into a container without it."""
        is_carried = record.users_value(env, "LD_PRELOAD") != env.get("LD_PRELOAD")
        return dict.fromkeys(PROGRAMS, "" if is_carried else "this process was started without the library")


LAYER = Driver()
