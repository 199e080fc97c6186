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

    from ..record import Edits
    from .layer import Enforcement

PROGRAMS = [*(framework.name for framework in FRAMEWORKS), "other CUDA programs"]


class Driver(Layer):
    holds_job_together = True

    def suits(self, countable: Sequence[bool]) -> bool:
        return any(countable)

    def apply(self, edits: Edits, task: Enforcement) -> None:
        edits.prepend("LD_PRELOAD", task.files.guard)
        edits.set(plan.LEDGER, task.files.ledger or None)

    def audit(self, env: Mapping[str, str], task: Enforcement) -> dict[str, str]:
        """The library carries itself on, but not through a setuid program or into a container without it."""
        is_carried = record.preloads_library(env)
        return dict.fromkeys(PROGRAMS, "" if is_carried else "this process was started without the library")


LAYER = Driver()
