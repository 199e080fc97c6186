"""NVIDIA's cards, through NVML."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import Any

from .card import Card, DriverError, NoDriver, Reading

LIBRARY = "NVML"
DEVICE_MAJOR = 195
PROCESS_LISTS = ("Compute", "Graphics", "MPSCompute")


class NvidiaCard(Card):
    def has_file(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == DEVICE_MAJOR:
                return os.minor(status.st_rdev) == self.minor
        named = re.fullmatch(r"nvidia(\d{1,4})", os.path.basename(path))
        return bool(named and int(named[1]) == self.minor)


def load() -> Any:
    """pynvml opens the library only in nvmlInit, so the import alone cannot hang."""
    try:
        import pynvml
    except ImportError:
        raise NoDriver("NVML cannot start: the Python package nvidia-ml-py is not installed") from None
    return pynvml


def _card(nvml: Any, handle: Any) -> Card:
    try:
        # What the driver reserves for itself is no part of the total that CUDA programs see.
        info = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        memory = info.total - info.reserved
    except (nvml.NVMLError, AttributeError):
        memory = nvml.nvmlDeviceGetMemoryInfo(handle).total
    try:
        mig = nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except nvml.NVMLError:
        mig = False
    uuid = os.fsdecode(nvml.nvmlDeviceGetUUID(handle))
    return NvidiaCard(uuid, nvml.nvmlDeviceGetMinorNumber(handle), memory, mig)


def _processes(nvml: Any, handle: Any) -> dict[int, int | None]:
    """A process may be on several lists, each time with all of its memory."""
    found: dict[int, int | None] = {}
    for kind in PROCESS_LISTS:
        try:
            listed = getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
        except nvml.NVMLError as error:
            absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if kind == PROCESS_LISTS[0] or error.value not in absent:
                raise
            continue
        for process in listed:
            if found.get(process.pid) is None:
                found[process.pid] = process.usedGpuMemory
    return found


def read(reading: Reading, with_processes: bool) -> None:
    """Adds this vendor's cards. NVML is closed again afterwards, since it keeps GPUs from being reset."""
    nvml = load()
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        kind = NoDriver if error.value == nvml.NVML_ERROR_LIBRARY_NOT_FOUND else DriverError
        raise kind(f"NVML cannot start: {error}; try `nvidia-smi` on this node") from None
    for index in range(count):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            card = _card(nvml, handle)
        except nvml.NVMLError as error:
            reading.problems.append(f"NVML cannot read its GPU {index}: {error}")
            reading.worth_retrying |= error.value != nvml.NVML_ERROR_NOT_SUPPORTED
            continue
        reading.cards.append(card)
        try:
            card.processes = _processes(nvml, handle) if with_processes and not card.mig else None
        except nvml.NVMLError as error:
            card.problem = f"NVML cannot list its processes: {error}"
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()
