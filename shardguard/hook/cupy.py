"""CuPy: keeps the limit of the memory pool in use, which a program can set at any time, within the cap."""

import functools
import os
import re
import sys
from typing import Any

from ..frameworks.cupy import NAME, VARIABLE, parse
from . import shortage, variables
from .caps import as_seen, cap_of, current_plan
from .faults import contained, escapes


def _in_bytes(text: str, memory: int) -> int:
    limit = parse(text) or 0
    return int(limit * memory) if isinstance(limit, float) else limit


def _capped_malloc(pool: Any, runtime: Any) -> Any:
    get_device, get_limit, pool_malloc = runtime.getDevice, pool.get_limit, pool.malloc
    checked: "dict[int, int]" = {}

    @contained(NAME)
    def lower_limit(device: int, limit: int) -> None:
        plan = current_plan()
        if plan:
            memory = runtime.memGetInfo()[1]
            # Our own value is the least of the step's caps, and the user's percentage is of the real card.
            if device not in checked and limit == _in_bytes(os.environ.get(VARIABLE, ""), memory):
                limit = _in_bytes(variables.users(VARIABLE), int(as_seen(plan, device, 1.0) * memory))
            cap = cap_of(plan, device, memory).size or memory
            pool.set_limit(size=min(limit or cap, cap))

    def malloc(size: int) -> Any:
        device = get_device()
        if get_limit() != checked.get(device):
            lower_limit(device, get_limit())
            checked[device] = get_limit()
        return pool_malloc(size)

    malloc.__self__ = pool  # type: ignore[attr-defined]  # programs find the pool by get_allocator().__self__
    return malloc


def _read_error(text: str) -> "tuple[int, int] | None":
    """'Out of memory allocating 1,024 bytes (allocated so far: 512 bytes, limit set to: 1,000 bytes).'"""
    sizes = [int(digits.replace(",", "")) for digits in re.findall(r"([\d,]+) bytes", text)[:2]]
    return (sys.modules["cupy.cuda"].runtime.getDevice(), sum(sizes)) if sizes else None


@contained(NAME)
def patch(cuda: Any) -> None:
    set_allocator = cuda.set_allocator

    @functools.wraps(set_allocator)
    def set_capped_allocator(allocator: Any = None) -> None:
        with contained(NAME):
            pool = getattr(allocator, "__self__", None)
            if isinstance(pool, cuda.MemoryPool) and allocator.__name__ == "malloc":
                allocator = _capped_malloc(pool, cuda.runtime)
            else:
                escapes(NAME, "the program has replaced its memory pool")
        set_allocator(allocator)

    cuda.set_allocator = set_capped_allocator
    if hasattr(sys.modules["cupy"], "get_default_memory_pool"):  # its import is over
        set_capped_allocator(cuda.get_allocator())
    shortage.explain_errors(cuda.memory.OutOfMemoryError, _read_error)
