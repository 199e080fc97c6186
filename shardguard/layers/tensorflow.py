"""TensorFlow: no variable caps it, but this one stops it from taking the whole card at its start."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from .target import Target

VARIABLE = "TF_FORCE_GPU_ALLOW_GROWTH"


def apply(edits: "Edits", target: "Target") -> None:
    edits.set_default(VARIABLE, "true")
