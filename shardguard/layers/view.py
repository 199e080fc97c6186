"""The `view` layer: the driver layer's library shows the job a card of its budget's size.

The frameworks' fractions are then of that smaller card. A container that kept those variables and lost the
library would be all but uncapped, so this layer also takes the library into Apptainer.
"""

from __future__ import annotations

from . import apptainer
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..plan import Plan
    from ..record import Edits
    from .layer import Coverage, Task


class View(Layer):
    def suits(self, countable: Sequence[bool]) -> bool:
        """The fractions apply to every GPU, so every one must look smaller."""
        return all(countable)

    def adjust(self, plan: Plan) -> None:
        plan.view = True

    def apply(self, edits: Edits, task: Task) -> None:
        apptainer.carry_in(edits, task.files)

    def describe(self, coverage: Coverage) -> None:
        coverage.sees_budget = True

    def audit(self, env: Mapping[str, str], task: Task) -> dict[str, str]:
        return {"Apptainer containers": apptainer.what_keeps_it_out(env)}


LAYER = View()
