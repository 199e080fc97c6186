"""NVIDIA's cards and MIG instances, through NVML."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..inventory.device import NVIDIA
from .card import Card, DriverError, NoDriver, Reading

VENDOR, LIBRARY, SOURCE = NVIDIA, "NVML", "nvml"
PROCESS_LISTS = ("Compute", "Graphics", "MPSCompute")
REVISIONS = ("_v3", "_v2")  # of the calls that list processes
RECENT = 5  # the seconds over which NVML averages a process's use of the card's time
NO_INSTANCE = 0xFFFFFFFF
MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"  # gpu0/gi1/ci0/access 13
MIG_STEM = "nvidia-cap"  # a compute instance's file in /dev/nvidia-caps
MIG_FOLDERS = "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"
LISTED_WHOLE = "MIG is on, but gres.conf names the whole card; use AutoDetect=nvml or MultipleFiles="


def layout() -> object:
    """Changes when a MIG instance is made or destroyed. It does not enter the driver."""
    found = {}
    for folder in glob.glob(MIG_FOLDERS):
        with contextlib.suppress(OSError):
            found[folder] = os.stat(folder).st_mtime_ns
    return found


def load() -> Any:
    """pynvml opens the library only in nvmlInit, so the import alone cannot hang."""
    try:
        import pynvml
    except ImportError:
        raise NoDriver("NVML cannot start: the Python package nvidia-ml-py is not installed") from None
    return pynvml


def _if_supported(nvml: Any, call: Callable[..., Any], *arguments: Any) -> Any:
    """None where this card or this driver has no answer. Any other error is raised."""
    with contextlib.suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return call(*arguments)


def _memory(nvml: Any, handle: Any) -> int:
    """0 for a GPU that shares the host's memory, such as the GB10."""
    try:
        # What the driver reserves for itself is no part of the total that CUDA programs see.
        info = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
        return int(info.total - info.reserved)
    except (nvml.NVMLError, AttributeError):
        return _if_supported(nvml, lambda: int(nvml.nvmlDeviceGetMemoryInfo(handle).total)) or 0


def _uuid(nvml: Any, handle: Any) -> str:
    """Before driver 470 an instance's is MIG-GPU-…/1/0, which no other part can read."""
    uuid = os.fsdecode(_if_supported(nvml, nvml.nvmlDeviceGetUUID, handle) or "")
    return "" if "/" in uuid else uuid


def _card(nvml: Any, handle: Any) -> Card:
    minor = _if_supported(nvml, nvml.nvmlDeviceGetMinorNumber, handle)
    pci = ""
    with contextlib.suppress(nvml.NVMLError):
        info = nvml.nvmlDeviceGetPciInfo(handle)
        pci = f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return Card(NVIDIA, "", minor, 0, pci, mig=True, problem=LISTED_WHOLE)
    return Card(NVIDIA, _uuid(nvml, handle), minor, _memory(nvml, handle), pci)


def _instances(nvml: Any, card: Card, handle: Any) -> list[tuple[Card, Any]]:
    handles = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(nvml.NVMLError_NotFound):  # the gap that a destroyed instance has left
            handles.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))
    words = Path(MIG_MINORS).read_text().split() if handles else []
    minors = dict(zip(words[::2], map(int, words[1::2])))
    gpu_instances = [nvml.nvmlDeviceGetGpuInstanceId(own) for own in handles]
    found: list[tuple[Card, Any]] = []
    for own, gpu_instance in zip(handles, gpu_instances):
        name = f"gpu{card.minor}/gi{gpu_instance}/ci{nvml.nvmlDeviceGetComputeInstanceId(own)}/access"
        uuid, memory, shares = _uuid(nvml, own), _memory(nvml, own), gpu_instances.count(gpu_instance) > 1
        instance = Card(NVIDIA, uuid, minors.get(name), memory, mig=True, shares_memory=shares, stem=MIG_STEM)
        found.append((instance, own))
    return found


def _list(nvml: Any, kind: str, handle: Any) -> list[Any]:
    """By the newest revision that the driver has. pynvml's call without one tries only the newest."""
    for revision in REVISIONS:
        # The package wraps some revisions, to turn FUNCTION_NOT_FOUND into an error of another class.
        if call := getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses{revision}", None):
            with contextlib.suppress(nvml.NVMLError_FunctionNotFound):
                return list(getattr(call, "__wrapped__", call)(handle))
    raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _processes(nvml: Any, card: Card, handle: Any) -> dict[int, int | None]:
    """A process may be on several lists, each time with all of its memory."""
    listed = _list(nvml, PROCESS_LISTS[0], handle)
    for kind in PROCESS_LISTS[1:]:
        listed += _if_supported(nvml, _list, nvml, kind, handle) or []
    if card.shares_memory:
        own = (nvml.nvmlDeviceGetComputeInstanceId(handle), NO_INSTANCE)
        listed = [process for process in listed if process.computeInstanceId in own]
    found: dict[int, int | None] = {}
    for process in listed:
        if found.get(process.pid) is None:
            found[process.pid] = process.usedGpuMemory
    return found


def _busy(nvml: Any, handle: Any) -> dict[int, int] | None:
    """NVML lists no idle process, and answers NOT_FOUND where all were idle. It has no figures under MIG."""
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - RECENT) * 1e6))
    except nvml.NVMLError as error:
        return {} if error.value in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_SUCCESS) else None
    busy = {sample.pid: sample.smUtil for sample in samples}
    return busy if max(busy.values(), default=0) <= 100 else None


def read(reading: Reading, with_processes: bool) -> None:
    """Adds this vendor's cards. NVML then keeps the GPUs from being reset, until this process ends."""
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
            reading.cards.append(card)
            usable = _instances(nvml, card, handle) if card.mig else [(card, handle)]
        except (nvml.NVMLError, OSError) as error:
            reading.problems.append(f"NVML cannot read its GPU {index}: {error}")
            reading.worth_retrying |= getattr(error, "value", None) != nvml.NVML_ERROR_NOT_SUPPORTED
            continue
        reading.cards += [instance for instance, _ in usable if card.mig]
        for own, own_handle in usable if with_processes else ():
            try:
                own.processes = _processes(nvml, own, own_handle)
                own.busy = _busy(nvml, own_handle) if reading.with_time else None
            except nvml.NVMLError as error:
                own.problem = f"NVML cannot list its processes: {error}"
