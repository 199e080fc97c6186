"""CUDA.jl: a hard limit on its memory pool."""

from .target import Target, number, percentage

VARIABLE = "JULIA_CUDA_HARD_MEMORY_LIMIT"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "kB": 10**3, "MB": 10**6, "GB": 10**9}
UNITS.update({"k": 10**3, "M": 10**6, "G": 10**9, "": 1})


def parse(text: str) -> "float | None":
    """'1073741824', '1.5GiB', '2G' (in powers of 1000) or '25%'."""
    if text.endswith("%"):
        return percentage(text)
    unit = next(unit for unit in UNITS if text.endswith(unit))
    count = number(text[: len(text) - len(unit)])
    return None if count is None else int(count * UNITS[unit])


def write_cap(target: Target) -> None:
    target.set_limit(VARIABLE, str(target.cap.size or target.cap.percent), parse)
