"""NVIDIA's cards and MIG instances, through NVML."""

from __future__ import annotations

import contextlib
import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..inventory.device import NVIDIA
from . import files
from .card import Card, DriverError, NoDriver, Reading

T = TypeVar("T")

VENDOR, LIBRARY, SOURCE = NVIDIA, "NVML", "nvml"
PROCESS_LISTS = ("Compute", "Graphics", "MPSCompute")
REVISIONS = ("_v3", "_v2")  # of the calls that list processes
NO_INSTANCE = 0xFFFFFFFF
MIG_MINORS = "/proc/driver/nvidia-caps/mig-minors"  # gpu0/gi1/ci0/access 13
MIG_FOLDERS = "/proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"
LISTED_WHOLE = "MIG is on, but gres.conf names the whole card; use AutoDetect=nvml or MultipleFiles="


class NvidiaCard(Card):
    def has_file(self, path: str) -> bool:
        minor = files.nvidia_minor(path)
        return minor == self.minor if minor is not None else files.drm_owner(path) == (NVIDIA, self.pci)


class MigInstance(Card):
    """Its `minor` is that of the compute instance's file in /dev/nvidia-caps."""

    def has_file(self, path: str) -> bool:
        return self.minor is not None and files.number(path, "nvidia-cap") == self.minor


def may_be_here() -> bool:
    return True  # only NVML can tell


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


def _if_supported(nvml: Any, call: Callable[[], T]) -> T | None:
    """None where this card or this driver has no answer. Any other error is raised."""
    try:
        return call()
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return None
        raise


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
    uuid = os.fsdecode(_if_supported(nvml, lambda: nvml.nvmlDeviceGetUUID(handle)) or "")
    return "" if "/" in uuid else uuid


def _card(nvml: Any, handle: Any) -> Card:
    minor = _if_supported(nvml, lambda: nvml.nvmlDeviceGetMinorNumber(handle))
    pci = ""
    with contextlib.suppress(nvml.NVMLError):
        info = nvml.nvmlDeviceGetPciInfo(handle)
        pci = f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            return NvidiaCard(NVIDIA, "", minor, 0, pci, mig=True, problem=LISTED_WHOLE)
    return NvidiaCard(NVIDIA, _uuid(nvml, handle), minor, _memory(nvml, handle), pci)


def _instance_handles(nvml: Any, handle: Any) -> Iterator[Any]:
    """The indices have gaps where instances have been destroyed."""
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_FOUND:
                raise


def _instances(nvml: Any, card: Card, handle: Any) -> list[tuple[Card, Any]]:
    handles = list(_instance_handles(nvml, handle))
    words = Path(MIG_MINORS).read_text().split() if handles else []
    minors = dict(zip(words[::2], map(int, words[1::2])))
    gpu_instances = [nvml.nvmlDeviceGetGpuInstanceId(own) for own in handles]
    found: list[tuple[Card, Any]] = []
    for own, gpu_instance in zip(handles, gpu_instances):
        name = f"gpu{card.minor}/gi{gpu_instance}/ci{nvml.nvmlDeviceGetComputeInstanceId(own)}/access"
        instance = MigInstance(NVIDIA, _uuid(nvml, own), minors.get(name), _memory(nvml, own), mig=True)
        instance.shares_memory = gpu_instances.count(gpu_instance) > 1
        found.append((instance, own))
    return found


def _list(nvml: Any, kind: str, handle: Any) -> list[Any]:
    """By the newest revision that the driver has. pynvml's call without one tries only the newest."""
    for revision in REVISIONS:
        # The package wraps some revisions, to turn FUNCTION_NOT_FOUND into an error of another class.
        call = getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses{revision}", None)
        try:
            if call:
                return list(getattr(call, "__wrapped__", call)(handle))
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                raise
    raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _processes(nvml: Any, card: Card, handle: Any) -> dict[int, int | None]:
    """A process may be on several lists, each time with all of its memory."""
    listed = _list(nvml, PROCESS_LISTS[0], handle)
    for kind in PROCESS_LISTS[1:]:
        listed += _if_supported(nvml, lambda: _list(nvml, kind, handle)) or []  # noqa: B023 (called at once)
    if card.shares_memory:
        own = (nvml.nvmlDeviceGetComputeInstanceId(handle), NO_INSTANCE)
        listed = [process for process in listed if process.computeInstanceId in own]
    found: dict[int, int | None] = {}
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
            except nvml.NVMLError as error:
                own.problem = f"NVML cannot list its processes: {error}"
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()
