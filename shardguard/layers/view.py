"""The `view` layer: the driver layer's library shows the job a card of its budget's size.

It also takes the library into Apptainer, so that a container sees the same card.
"""

from __future__ import annotations

from ..plan import RESERVE
from . import apptainer
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..plan import Plan
    from ..record import Edits
    from .layer import Task


class View(Layer):
    def suits(self, countable: Sequence[bool]) -> bool:
        """The fractions apply to every GPU, so every one must look smaller."""
        return all(countable)

    def adjust(self, plan: Plan) -> None:
        plan.view, plan.reserve = True, RESERVE

    def apply(self, edits: Edits, task: Task) -> None:
        apptainer.carry_in(edits, task.files)

    def audit(self, env: Mapping[str, str], task: Task) -> dict[str, str]:
        return {"Apptainer containers": apptainer.what_keeps_it_out(env)}


LAYER = View()
