"""CuPy: a limit on its memory pool."""

from ..record import Edits
from .target import Target, percentage, set_limit, whole_number

NAME = "CuPy"
VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


def parse(text: str) -> "float | None":
    """'1073741824' or '12.5%'."""
    return percentage(text) if text.endswith("%") else whole_number(text)


def write_cap(edits: Edits, target: Target) -> None:
    cap = target.cap
    if not cap.size and target.has_hook and whole_number(edits.get(VARIABLE) or ""):
        return  # only the hook, which learns the GPU's size, can tell which is lower
    set_limit(edits, VARIABLE, str(cap.size or cap.percent), cap, parse)
