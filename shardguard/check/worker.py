"""A process that calls the GPU's driver for the probe. A question and its answer are each a line of JSON."""

from __future__ import annotations

import contextlib
import ctypes
import json
import sys
import uuid
from ctypes import byref, c_size_t

from ..errors import ShardguardError
from ..gpus import nvidia
from ..gpus.card import Reading

OUT_OF_MEMORY, DEVICE_UNAVAILABLE = 2, 46  # the second is what a card in exclusive mode answers


class Cuda:
    """Each public method is a question."""

    def __init__(self) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._call("cuInit", 0)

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
        context, no_room = ctypes.c_void_p(), (OUT_OF_MEMORY, DEVICE_UNAVAILABLE)
        is_made = self._call("cuDevicePrimaryCtxRetain", byref(context), 0, allowed=no_room)
        return is_made and self._call("cuCtxSetCurrent", context)

    def free_memory(self) -> int:
        self._call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def take(self, size: int) -> bool:
        return self._call("cuMemAlloc_v2", byref(c_size_t()), c_size_t(size), allowed=(OUT_OF_MEMORY,))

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
