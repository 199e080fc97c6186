"""PyTorch: sets each device's memory fraction when CUDA starts, and keeps it within the cap afterwards."""

import functools
import os
import sys
import threading

from ..frameworks.pytorch import FRAMEWORK, HIDING, VARIABLE, fraction_in
from . import driver, variables
from .caps import cap_of, current_plan
from .faults import contained, escapes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NAME = FRAMEWORK.name


def _users_fraction() -> float:
    fractions = (fraction_in(variables.users(name)) for name in (VARIABLE, *HIDING))
    return min((fraction for fraction in fractions if fraction is not None), default=1.0)


def set_leaving_no_context(setter: "Callable[[], object]", device: int, resettable: bool) -> None:
    """Before 2.10 the setter selects the device and creates a context there, some 500 MiB of its memory.

    A thread of its own takes the selection away with it, and the context, still empty, is destroyed.
    """
    unused = resettable and not driver.has_context(device)
    thread = threading.Thread(target=contained(NAME)(setter))
    thread.start()
    thread.join()
    if unused and driver.has_context(device):
        driver.destroy_context(device)


class _Fractions:
    def __init__(self, cuda: "Any", native: "Any") -> None:
        self._cuda, self._native = cuda, native
        self._set = native._cuda_setMemoryFraction
        self._caps: "dict[int, float]" = {}

    def set_within_cap(self, fraction: float, device: int) -> None:
        self._set(min(fraction, self._caps.get(device, 1.0)), device)

    def start(self, late: bool = False) -> None:
        plan = current_plan()
        if not plan:
            return
        backend = getattr(self._native, "_cuda_getAllocatorBackend", lambda: "native")()
        if backend == "pluggable":
            escapes(NAME, "the program has replaced its allocator")
        elif backend == "native" and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
            escapes(NAME, "PYTORCH_NO_CUDA_MEMORY_CACHING turns its allocator off")
        own = _users_fraction()
        count = self._native._cuda_getDeviceCount()
        # cudaMallocAsync keeps a stream in the context that it makes, and another thread might start to use
        # the context meanwhile. With one GPU it is the context that the program needs anyway.
        resettable = backend == "native" and (count > 1 or threading.active_count() == 1)
        for device in range(count):
            memory = self._cuda.get_device_properties(device).total_memory
            self._caps[device] = cap_of(plan, device, memory).fraction
            set_leaving_no_context(functools.partial(self._hold, device, own, late), device, resettable)

    def _hold(self, device: int, own: float, late: bool) -> None:
        getter = late and getattr(self._native, "_cuda_getMemoryFraction", None)
        self.set_within_cap(min(own, (getter and getter(device)) or 1.0), device)


@contained(NAME)
def patch(cuda: "Any") -> None:
    native = sys.modules["torch._C"]
    if not hasattr(native, "_cuda_getDeviceCount"):
        return  # a build for the CPU
    fractions = _Fractions(cuda, native)
    native._cuda_setMemoryFraction = fractions.set_within_cap  # type: ignore[attr-defined]
    if cuda.is_initialized():
        fractions.start(late=True)
    else:
        cuda._lazy_call(contained(NAME)(fractions.start))
