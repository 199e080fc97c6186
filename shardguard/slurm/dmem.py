"""The GPUs whose memory the kernel limits for a job, as Slurm 26.11 has it do under ConstrainDeviceMemory.

Slurm announces that in SLURM_SHARD_MEM_PER_GPU, but a user can set that variable too. Only root can write
`dmem.max` in the job's cgroup:

    nvidia/0000:01:00/vidmem 3148288512
    drm/0000:79:00.0/vram max
"""

from __future__ import annotations

from ..sizes import is_count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

ROOT = "/sys/fs/cgroup"


def _read(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(1 << 16).decode("utf-8", "surrogateescape")
    except OSError:
        return ""


def limited_regions(cgroups: Callable[[], str] = lambda: _read("/proc/self/cgroup")) -> list[str]:
    """`cgroups` gives /proc/PID/cgroup of a step's process. A limit above the job's cgroup is not its own."""
    if not _read(f"{ROOT}/dmem.capacity"):  # no driver has registered a GPU with the dmem controller
        return []
    for line in cgroups().split("\n"):
        job, is_in_step, _ = line.split(":", 2)[-1].partition("/step_")
        if is_in_step and (limits := _read(f"{ROOT}{job}/dmem.max")):
            entries = (entry.rpartition(" ") for entry in limits.split("\n"))
            return [region for region, _, size in entries if is_count(size)]
    return []


def is_of(region: str, pci: str) -> bool:
    """NVIDIA's regions leave out the PCI address's function, and a domain has four digits or eight."""
    address, *parts = (text.lower().removesuffix(".0").lstrip("0") for text in (pci, *region.split("/")))
    return address in parts
