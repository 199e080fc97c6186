"""CuPy: a limit on its memory pool."""

from .target import Target, percentage, whole_number

NAME = "CuPy"
VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


def parse(text: str) -> "float | None":
    """'1073741824' or '12.5%'."""
    return percentage(text) if text.endswith("%") else whole_number(text)


def write_cap(target: Target) -> None:
    cap = target.cap
    if not cap.size and target.has_hook and whole_number(target.env.get(VARIABLE, "")):
        return  # only the hook, which learns the GPU's size, can tell which is lower
    target.set_limit(VARIABLE, str(cap.size or cap.percent), parse)
