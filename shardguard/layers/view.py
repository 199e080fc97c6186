"""The `view` layer: the driver layer's library shows the job a card of its budget's size.

It also takes the library into Apptainer, so that a container sees the same card.
"""

from __future__ import annotations

from . import apptainer
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..record import Edits
    from .layer import Enforcement


class View(Layer):
    def suits(self, countable: Sequence[bool]) -> bool:
        """The fractions apply to every GPU, so every one must look smaller."""
        return all(countable)

    def apply(self, edits: Edits, task: Enforcement) -> None:
        apptainer.carry_in(edits, task.files)

    def audit(self, env: Mapping[str, str], task: Enforcement) -> dict[str, str]:
        return {"Apptainer containers": apptainer.what_keeps_it_out(env)}


LAYER = View()
