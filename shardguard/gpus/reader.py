"""Reads every vendor's cards, in a helper process: a driver can hang where no signal reaches its caller."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from types import ModuleType
from typing import cast

from .. import plan
from ..inventory.device import Device
from . import amd, nvidia
from .card import DriverError, NoDriver, Reading
from .helper import Helper

# Each has VENDOR (as in `Device.vendor`), LIBRARY (for messages), SOURCE (for metrics and JSON), and the
# functions layout and read. Without its driver, `layout` may give None, and `read` raises NoDriver.
VENDORS = (nvidia, amd)


def vendors_of(devices: Sequence[Device]) -> list[ModuleType]:
    """Those of Slurm's GPUs, and so not that of a processor's own graphics. If in doubt, all that may be."""
    named = {device.vendor for device in devices}
    in_doubt = "" in named or not any(vendor.VENDOR in named for vendor in VENDORS)
    return [one for one in VENDORS if one.VENDOR in named or (in_doubt and one.layout() is not None)]


def read_here(devices: Sequence[Device], with_processes: bool = True, with_time: bool = False) -> Reading:
    """Only for a process that is a helper itself."""
    os.environ[plan.VARIABLE] = ""  # inside a job, the `view` layer would show the budget as the card
    reading, errors, vendors = Reading(with_time=with_time), [], vendors_of(devices)
    for vendor in vendors:
        try:
            vendor.read(reading, with_processes)
        except DriverError as error:
            errors.append(error)
            is_absent = isinstance(error, NoDriver)
            reading.worth_retrying |= not is_absent
            if not is_absent or any(device.vendor == vendor.VENDOR for device in devices):
                reading.failures[vendor.SOURCE] = str(error)
    if len(errors) == len(vendors):
        raise errors[0]
    return reading


class CardReader(Helper):
    """Its result is a Reading. `devices` are Slurm's, where they are known."""

    def __init__(self, timeout: float) -> None:
        super().__init__("", timeout)

    def start_reading(self, devices: Sequence[Device], with_processes: bool) -> None:
        self.name = " or ".join(vendor.LIBRARY for vendor in vendors_of(devices))
        self.start(lambda: read_here(devices, with_processes, with_time=with_processes))

    def read(self, devices: Sequence[Device] = ()) -> Reading:
        if nvidia in vendors_of(devices):
            with contextlib.suppress(NoDriver):
                nvidia.load()  # once, and not in the helper of every poll
        self.start_reading(devices, with_processes=True)
        return cast(Reading, self.result())
