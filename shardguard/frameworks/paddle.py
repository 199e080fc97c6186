"""PaddlePaddle: a limit in MiB. It takes no percentage, so it needs the GPU's size."""

from ..plan import MIB
from .framework import Framework
from .target import set_limit, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from .target import Limit, Target

VARIABLE = "FLAGS_gpu_memory_limit_mb"


def parse(text: str) -> "Limit":
    mib = whole_number(text)
    return None if mib is None else mib * MIB


class Paddle(Framework):
    name = "Paddle"
    limits = (VARIABLE,)

    def apply(self, edits: "Edits", target: "Target") -> None:
        if target.cap.mib:
            set_limit(edits, VARIABLE, str(target.cap.mib), target.cap, parse)


FRAMEWORK = Paddle()
