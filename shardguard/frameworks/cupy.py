"""CuPy: a limit on its memory pool."""

from .framework import Framework
from .target import percentage, set_limit, whole_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from .target import Limit, Target

VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


def parse(text: str) -> "Limit":
    """'1073741824' or '12.5%'."""
    return percentage(text) if text.endswith("%") else whole_number(text)


class CuPy(Framework):
    name = "CuPy"
    limits = (VARIABLE,)
    patches = {"cupy.cuda": "hook.cupy.patch"}

    def apply(self, edits: "Edits", target: "Target") -> None:
        cap = target.cap
        if not cap.size and target.has_hook:
            own = parse(edits.get(VARIABLE) or "")
            if own and isinstance(own, int):
                return  # only the hook, which learns the GPU's size, can tell which is lower
        set_limit(edits, VARIABLE, str(cap.size or cap.percent), cap, parse)


FRAMEWORK = CuPy()
