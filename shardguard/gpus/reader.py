"""Reads every vendor's cards, in a helper process: a driver can hang where no signal reaches its caller."""

from __future__ import annotations

import contextlib
import os

from .. import plan
from . import nvidia
from .card import NoDriver, Reading
from .helper import Call, Helper

# Each module has LIBRARY, load() and read(). Both functions raise NoDriver where the driver is absent.
VENDORS = (nvidia,)


def _read(with_processes: bool) -> Reading:
    os.environ.pop(plan.VARIABLE, None)  # inside a job, the `view` layer would show the budget as the card
    reading, absent = Reading(), []
    for vendor in VENDORS:
        try:
            vendor.read(reading, with_processes)
        except NoDriver as error:
            absent.append(error)
    if len(absent) == len(VENDORS):
        raise absent[0]
    return reading


class CardReader:
    def __init__(self, timeout: float) -> None:
        self._helper = Helper(" or ".join(vendor.LIBRARY for vendor in VENDORS), timeout)

    def read(self) -> Reading:
        """The cards with their processes."""
        for vendor in VENDORS:
            with contextlib.suppress(NoDriver):
                vendor.load()  # once, and not in the helper of every poll
        return self._helper.call(lambda: _read(with_processes=True))

    def start_listing(self) -> Call[Reading]:
        """The cards alone, for a caller that cannot wait."""
        return self._helper.start(lambda: _read(with_processes=False))
