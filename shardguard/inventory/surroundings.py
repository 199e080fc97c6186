"""Asks the node's kernel for what it alone knows of a job's GPUs."""

from __future__ import annotations

import posix

from ..slurm import dmem
from ..slurm.allocation import Surroundings
from .device import AMD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def has_only_amd() -> bool:
    return posix.access("/dev/kfd", posix.F_OK) and not posix.access("/dev/nvidiactl", posix.F_OK)


def find(cgroups: Callable[[], str] | None) -> Surroundings:
    """`cgroups` gives /proc/PID/cgroup of one of the job's processes, where there is one at hand."""
    vendor = AMD if has_only_amd() else ""  # the node has no inventory until slurmd restarts
    if not cgroups:
        return Surroundings(vendor)
    return Surroundings(vendor, dmem.limited_regions(cgroups()) if dmem.is_possible() else [])
