"""PaddlePaddle: a limit in MiB. It takes no percentage, so it needs the GPU's size."""

from ..plan import MIB
from .target import Target, whole_number

VARIABLE = "FLAGS_gpu_memory_limit_mb"


def parse(text: str) -> "int | None":
    mib = whole_number(text)
    return None if mib is None else mib * MIB


def write_cap(target: Target) -> None:
    if target.cap.mib:
        target.set_limit(VARIABLE, str(target.cap.mib), parse)
