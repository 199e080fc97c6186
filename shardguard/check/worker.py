"""A process that calls the GPU's driver for the probe. A question and its answer are each a line of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import sys
import uuid
from ctypes import byref, c_size_t, c_void_p

from ..errors import ShardguardError
from ..gpus import nvidia
from ..gpus.card import Reading

OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 2, 46  # the second is what a card in exclusive mode answers
NOT_READY, UNTIMED_EVENT = 600, 2
# The driver compiles this kernel for any card. Each of its rounds takes x to x / 2 + 1, so it stores 2.
PTX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 result, .param .u32 rounds)
{
    .reg .pred more; .reg .u32 left; .reg .f32 x; .reg .u64 place;
    ld.param.u32 left, [rounds];
    mov.f32 x, 0.0;
again:
    fma.rn.f32 x, x, 0.5, 1.0;
    sub.u32 left, left, 1;
    setp.ne.u32 more, left, 0;
    @more bra again;
    ld.param.u64 place, [result];
    cvta.to.global.u64 place, place;
    st.global.f32 [place], x;
    ret;
}
"""


class Cuda:
    """Each public method is a question."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)
        self._kernel, self._result = c_void_p(), c_size_t()
        self._events: list[c_void_p] = []

    def _call(self, name: str, *arguments: object, allowed: tuple[int, ...] = ()) -> bool:
        result = getattr(self._cuda, name)(*arguments)
        if result and result not in allowed:
            raise OSError(f"{name} gave CUDA error {result}")
        return not result

    def card(self) -> tuple[str, str]:
        name, digits = ctypes.create_string_buffer(96), ctypes.create_string_buffer(16)
        self._call("cuDeviceGetName", name, len(name), 0)
        revision = "_v2" if hasattr(self._cuda, "cuDeviceGetUuid_v2") else ""
        self._call("cuDeviceGetUuid" + revision, digits, 0)
        return name.value.decode(errors="replace"), f"GPU-{uuid.UUID(bytes=digits.raw)}"

    def total(self) -> int:
        self._call("cuDeviceTotalMem_v2", byref(total := c_size_t()), 0)
        return total.value

    def make_context(self) -> bool:
        context, no_room = c_void_p(), (OUT_OF_MEMORY, DEVICE_UNAVAILABLE)
        is_made = self._call("cuDevicePrimaryCtxRetain", byref(context), 0, allowed=no_room)
        return is_made and self._call("cuCtxSetCurrent", context)

    def free_memory(self) -> int:
        self._call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def take(self, size: int) -> bool:
        return self._call("cuMemAlloc_v2", byref(c_size_t()), c_size_t(size), allowed=(OUT_OF_MEMORY,))

    def try_kernel(self) -> bool:
        """Loads the kernel, and tells whether the GPU runs it."""
        self._call("cuModuleLoadData", byref(module := c_void_p()), PTX)
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"spin")
        self._call("cuMemAlloc_v2", byref(self._result), c_size_t(4))
        self.launch(1, 100)
        self._call("cuMemcpyDtoH_v2", byref(stored := ctypes.c_float()), self._result, c_size_t(4))
        return stored.value == 2

    def launch(self, count: int, rounds: int) -> None:
        """It does not wait for them."""
        values = self._result, ctypes.c_uint32(rounds)
        arguments = (c_void_p * 2)(*map(ctypes.addressof, values))
        self._events = [c_void_p() for _ in range(count)]
        for event in self._events:
            self._call("cuEventCreate", byref(event), UNTIMED_EVENT)
            self._call("cuLaunchKernel", self._kernel, 128, 1, 1, 128, 1, 1, 0, None, arguments, None)
            self._call("cuEventRecord", event, None)

    def unfinished(self) -> int:
        while self._events and self._call("cuEventQuery", self._events[0], allowed=(NOT_READY,)):
            del self._events[0]
        return len(self._events)

    def time_slice(self) -> int:
        """The latest that the driver took for this process's context, or 0."""
        return int(ctypes.CDLL(None).shardguard_slice(0))

    def nvml_card(self, card: str) -> tuple[str | None, int | None]:
        """The driver's version and the card's free bytes, as far as NVML tells them."""
        version = free = None
        with contextlib.suppress(ShardguardError):
            nvml = nvidia.load()
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlInit()
                version = nvml.nvmlSystemGetDriverVersion()
                free = nvml.nvmlDeviceGetMemoryInfo(nvml.nvmlDeviceGetHandleByUUID(card)).free
        return version, free

    def nvml_use(self, pid: int) -> int | None:
        reading = Reading()
        with contextlib.suppress(ShardguardError):
            nvidia.read(reading, with_processes=True)
        return next(filter(None, ((card.processes or {}).get(pid) for card in reading.cards)), None)


def main() -> None:
    try:
        driver = Cuda()
        for line in sys.stdin:
            question, *arguments = json.loads(line)
            print(json.dumps(getattr(driver, question)(*arguments)), flush=True)
    except OSError as error:
        sys.exit(str(error))
