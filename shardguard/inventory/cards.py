"""Each card's memory and UUID, from one pass of NVML.

NVML can hang where no signal reaches it, and while it is open it keeps the GPUs from being reset. So it runs
in a short-lived process that nobody has to wait for.
"""

from __future__ import annotations

import json
import os
import re
import signal
import stat
from typing import Any, NoReturn

from .device import Device

NVIDIA_MAJOR = 195


def minor_of(file: str) -> int | None:
    """The number that NVML calls a device file's minor."""
    try:
        status = os.stat(file)
        if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == NVIDIA_MAJOR:
            return os.minor(status.st_rdev)
    except OSError:
        pass
    named = re.fullmatch(r"nvidia(\d{1,4})", os.path.basename(file))
    return int(named[1]) if named else None


def describe(nvml: Any, handle: Any) -> dict[str, Any]:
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
    return {"minor": nvml.nvmlDeviceGetMinorNumber(handle), "uuid": uuid, "memory": memory, "mig": mig}


def _ask_nvml() -> dict[str, Any]:
    import pynvml

    answer: dict[str, Any] = {"cards": [], "problem": "", "retry": False}
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        answer.update(problem=str(error), retry=error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        return answer
    for index in range(count):
        try:
            answer["cards"].append(describe(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            answer["problem"] = f"GPU {index}: {error}"
            answer["retry"] |= error.value != pynvml.NVML_ERROR_NOT_SUPPORTED
    return answer


class Pass:
    """A pass under way. `finish` does not block once `fileno` is readable."""

    def __init__(self) -> None:
        self._fd, writing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            self._child(writing)
        os.close(writing)
        self.problem = ""
        self.retry = False  # whether another pass may do better

    @staticmethod
    def _child(fd: int) -> NoReturn:
        try:
            try:
                answer = _ask_nvml()
            except Exception as error:
                answer = {"cards": [], "problem": f"{type(error).__name__}: {error}", "retry": False}
            with open(fd, "w") as pipe:
                json.dump(answer, pipe)
        finally:
            os._exit(0)

    def fileno(self) -> int:
        return self._fd

    def kill(self) -> None:
        os.kill(self._pid, signal.SIGKILL)

    def finish(self, devices: list[Device]) -> None:
        """Fills in the devices that NVML knows. A MIG instance never gets its card's memory."""
        with open(self._fd) as pipe:
            text = pipe.read()
        try:
            answer = json.loads(text)
        except ValueError:
            answer = {"cards": [], "problem": "it hung or crashed", "retry": True}
        self.problem, self.retry = answer["problem"], answer["retry"]
        by_minor = {card["minor"]: card for card in answer["cards"]}
        for device in devices:
            card = by_minor.get(minor_of(device.file))  # None for a MIG instance's own file
            if card and card["mig"]:
                device.mig, device.uuid, device.memory = True, "", 0
            elif card:
                device.mig, device.uuid, device.memory = False, card["uuid"], card["memory"]
