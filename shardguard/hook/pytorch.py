"""PyTorch: sets each device's memory fraction when CUDA starts, and keeps it within the cap afterwards."""

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..frameworks import alloc_conf
from ..frameworks.pytorch import HIDING, NAME, VARIABLE, fraction_in
from ..state.ledger import SIZED_ITSELF
from . import driver, shortage, variables
from .caps import as_seen, cap_of, current_plan
from .faults import contained, escapes

# These take a fraction of the memory that they find, however little they need.
SIZE_THEMSELVES = ("vllm", "sglang")
# They start CUDA and need no context, so they work on a full GPU.
QUERIES = ("get_device_properties", "current_device", "init")


def is_old() -> bool:
    """PyTorch 2.9 and older take no fraction from a variable, and need a context to set one."""
    version = __import__("torch.version", fromlist=["__version__"]).__version__
    return [int(number) for number in re.findall(r"\d+", version)[:2]] < [2, 10]


def _users_fraction() -> float:
    fractions = (fraction_in(variables.users(name)) for name in (VARIABLE, *HIDING))
    return min((fraction for fraction in fractions if fraction is not None), default=1.0)


def set_leaving_no_context(setter: "Callable[[], object]", device: int, resettable: bool) -> None:
    """Before 2.10 the setter selects the device and creates a context there, some 500 MiB of its memory.

    A thread of its own takes the selection away with it, and the context, still empty, is destroyed.
    """
    is_unused = resettable and not driver.has_context(device)
    thread = threading.Thread(target=setter)
    thread.start()
    thread.join()
    if is_unused:
        driver.destroy_context(device)


@contained(NAME)
def _drop_fraction() -> None:
    """Scripts copy PYTORCH_ALLOC_CONF, with our fraction, into a name where old PyTorch dies of that key."""
    for name in HIDING:
        settings, broken = alloc_conf.parse(os.environ.get(name, ""))
        if settings.pop(alloc_conf.FRACTION, None) and not broken:
            os.environ[name] = alloc_conf.render(settings)


class Fractions:
    def __init__(self, cuda: Any, native: Any) -> None:
        self._cuda, self._native = cuda, native
        self._set = native._cuda_setMemoryFraction
        self._caps: "dict[int, float]" = {}
        self._scales: "dict[int, float]" = {}  # from a fraction of the real card to one of the visible card
        self._in_force: "dict[int, float]" = {}
        self._lifts = False  # whether the allocator takes a fraction of 1 for no limit
        self._no_room: "Exception | None" = None  # why no GPU could be capped: no room for a context

    def set_within_cap(self, fraction: float, device: int) -> None:
        """The visible card is smaller than the budget, so a limit of all of it is left to the library."""
        scale = self._scales.get(device, 1.0)
        fraction = min(fraction * scale, self._caps.get(device, 1.0))
        if fraction != 1 or scale <= 1 or self._lifts or device in self._in_force:
            self._set(fraction, device)
            self._in_force[device] = fraction

    def start(self, late: bool = False) -> None:
        self._no_room = None
        plan = current_plan()
        if not plan:
            return
        backend = getattr(self._native, "_cuda_getAllocatorBackend", lambda: "native")()
        if backend == "pluggable":
            escapes(NAME, "the program has replaced its allocator")
        elif backend == "native" and os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
            escapes(NAME, "PYTORCH_NO_CUDA_MEMORY_CACHING turns its allocator off")
        count = self._native._cuda_getDeviceCount()
        self._lifts = backend == "native" and not is_old()
        # cudaMallocAsync keeps a stream in the context that it makes. Another thread might start to use it.
        resettable = backend == "native" and threading.active_count() == 1 and not driver.is_guarded()
        errors: "list[Exception]" = []
        for device in range(count):
            memory = self._cuda.get_device_properties(device).total_memory
            self._caps[device] = cap_of(plan, device, memory).fraction
            self._scales[device] = as_seen(plan, device, 1.0)
            if is_old() and count > 1 and driver.is_guarded():
                continue  # the setter would leave a context on a GPU that the process may never use
            set_leaving_no_context(functools.partial(self._hold, device, late, errors), device, resettable)
        full = [error for error in errors if "out of memory" in str(error)]
        if full and len(full) == count:
            self._no_room = full[0]
        elif full:
            escapes(NAME, "one of its GPUs was full when CUDA started")
        for error in errors:
            if error not in full:
                raise error

    def _hold(self, device: int, late: bool, errors: "list[Exception]") -> None:
        try:
            getter = late and getattr(self._native, "_cuda_getMemoryFraction", None)
            earlier = (getter and getter(device)) or 1.0
            kept = earlier / self._scales[device] if earlier < 1 else 1.0
            self.set_within_cap(min(_users_fraction(), kept), device)
        except Exception as error:
            errors.append(error)

    def with_second_try(self, start_cuda: "Callable[[], None]") -> "Callable[[], None]":
        """For old PyTorch, whose C++ calls this before each CUDA operation, until it has returned once."""
        get_device = self._native._cuda_getDevice

        @functools.wraps(start_cuda)
        def start_cuda_capped() -> None:
            if not self._cuda.is_initialized():
                _drop_fraction()
                start_cuda()
            if not self._no_room or driver.is_guarded():
                return
            if sys._getframe(1).f_code.co_name in QUERIES:
                # The real one would be that one call. No other device can be current.
                self._native._cuda_getDevice = lambda: 0
                return
            contained(NAME)(self.start)()
            if self._no_room:
                raise self._no_room  # as the operation would; the program's next try comes here again
            self._native._cuda_getDevice = get_device

        return start_cuda_capped

    def with_free_memory_lowered(self, get_info: "Callable[..., Any]") -> "Callable[..., Any]":
        """Programs that plan by the free memory, as accelerate does, must not count on more than the cap."""

        def get_capped_info(device: int) -> "tuple[int, int]":
            free, total = get_info(device)
            with contained(NAME):
                if any(name in sys.modules for name in SIZE_THEMSELVES):
                    driver.flag(device, SIZED_ITSELF)
                if device in self._in_force:
                    left = round(self._in_force[device] * total) - self._cuda.memory_reserved(device)
                    free = max(min(free, left), 0)
            return free, total

        return get_capped_info

    def read_error(self, text: str) -> "tuple[int, int] | None":
        """'Tried to allocate 256.00 MiB. GPU 0 has …', or cudaMallocAsync's 'on device 0 … Requested : …'."""
        wanted = shortage.size_after(r"Tried to allocate |Requested +: ", text)
        named = re.search(r"(?:GPU|device) (\d+)", text)
        if not self._caps or not (wanted or "more than 1EB" in text):
            return None
        device = int(named.group(1)) if named else self._cuda.current_device()
        return device, self._cuda.memory_reserved(device) + (wanted or 1 << 60)


@contained(NAME)
def patch(cuda: Any) -> None:
    native: Any = sys.modules["torch._C"]
    if not hasattr(native, "_cuda_getDeviceCount"):
        return  # a build for the CPU
    fractions = Fractions(cuda, native)
    native._cuda_setMemoryFraction = fractions.set_within_cap
    # Behind torch.cuda.mem_get_info and torch.accelerator.get_memory_info.
    runtime = getattr(native, "_cudart", None)
    for owner, name in ((runtime, "cudaMemGetInfo"), (native, "_accelerator_getMemoryInfo")):
        if hasattr(owner, name):
            setattr(owner, name, fractions.with_free_memory_lowered(getattr(owner, name)))
    if hasattr(cuda, "OutOfMemoryError"):  # from 1.13 on
        shortage.explain_errors(cuda.OutOfMemoryError, fractions.read_error)
    if is_old():
        _drop_fraction()
        cuda._lazy_init = fractions.with_second_try(cuda._lazy_init)
    if cuda.is_initialized():
        fractions.start(late=True)
    else:
        cuda._lazy_call(contained(NAME)(fractions.start))
