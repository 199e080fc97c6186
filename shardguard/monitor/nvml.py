"""One pass over NVML: every card, and the memory of every process on it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

from ..errors import ShardguardError
from ..inventory import cards
from ..inventory.device import Device
from .helper import Helper

LISTS = ("Compute", "Graphics", "MPSCompute")


class NvmlError(ShardguardError):
    """NVML is missing, or cannot start."""


@dataclass
class Card:
    uuid: str
    minor: int
    memory: int
    mig: bool
    processes: dict[int, int | None] | None = None  # bytes by process id; None for what NVML does not tell
    problem: str = ""  # why it lists no processes


@dataclass
class Reading:
    cards: list[Card] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # of cards that did not even give their UUID

    def card_of(self, device: Device) -> Card | None:
        """By its device file only where the inventory has no UUID yet."""
        if device.mig:
            return None
        minor = None if device.uuid else cards.minor_of(device.file)
        return next((card for card in self.cards if card.uuid == device.uuid or card.minor == minor), None)


def _processes(nvml: Any, handle: Any) -> dict[int, int | None]:
    """A process may be on several lists, each time with all of its memory."""
    found: dict[int, int | None] = {}
    for kind in LISTS:
        try:
            listed = getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses")(handle)
        except nvml.NVMLError as error:
            absent = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if kind == LISTS[0] or error.value not in absent:
                raise
            continue
        for process in listed:
            if found.get(process.pid) is None:
                found[process.pid] = process.usedGpuMemory
    return found


def _read(nvml: Any) -> Reading:
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        raise NvmlError(f"NVML cannot start: {error}; try `nvidia-smi` on this node") from None
    reading = Reading()
    for index in range(count):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            card = Card(**cards.describe(nvml, handle))
        except nvml.NVMLError as error:
            reading.problems.append(f"NVML cannot read its GPU {index}: {error}")
            continue
        reading.cards.append(card)
        try:
            card.processes = None if card.mig else _processes(nvml, handle)
        except nvml.NVMLError as error:
            card.problem = f"NVML cannot list its processes: {error}"
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlShutdown()
    return reading


class Nvml:
    """It is open only during a pass, in a helper, since an open NVML keeps the GPUs from being reset."""

    def __init__(self, timeout: float) -> None:
        self._helper = Helper("NVML", timeout)

    def read(self) -> Reading:
        try:
            import pynvml  # once, and not in every helper; it loads the library only in nvmlInit
        except ImportError:
            raise NvmlError("NVML cannot start: the Python package nvidia-ml-py is not installed") from None
        return self._helper.call(lambda: _read(pynvml))
