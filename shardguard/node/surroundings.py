"""What a job's record and the inventory do not say of its GPUs, and the node's kernel does."""

from __future__ import annotations

import posix

from ..gpus.device import AMD
from ..slurm import dmem

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..allocation import Allocation


def _has_only_amd() -> bool:
    return posix.access("/dev/kfd", posix.F_OK) and not posix.access("/dev/nvidiactl", posix.F_OK)


def complete(held: Allocation, cgroups: Callable[[], str] | None) -> None:
    """`cgroups` gives /proc/PID/cgroup of one of the job's processes, where there is one at hand."""
    for gpu in held.gpus:
        if not gpu.vendor and _has_only_amd():  # the node has no inventory until slurmd restarts
            gpu.vendor = gpu.device.vendor = AMD
    if held.gpus and cgroups:
        held.note_limits(dmem.limited_regions(cgroups()) if dmem.is_possible() else [])
