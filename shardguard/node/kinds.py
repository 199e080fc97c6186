"""The kinds of GPU in the cluster, and the cap that some shards of each kind give."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from .. import allocation
from ..plan import Plan
from ..settings import Settings
from ..slurm import listing
from .site import Site


@dataclass
class Kind:
    """GPUs that are alike to a user."""

    type: str
    shards: int
    memory: int  # 0 where unknown
    request: str  # "shard:a100", or "shard" where Slurm takes no type
    nodes: list[str] = field(default_factory=list)
    partitions: set[str] = field(default_factory=set)

    def cap(self, shards: int, procs: int, settings: Settings) -> int:
        """Of each process. All the shards bring no cap, and the whole memory."""
        if shards == self.shards:
            return self.memory // procs
        return (
            Plan.of_shards(self.memory, self.shards, shards, settings.headroom, procs).smallest_cap().size
            or 0
        )

    def fewest(self, size: int, procs: int, settings: Settings) -> int | None:
        low, high = 1, self.shards + 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.cap(middle, procs, settings) >= size else (middle + 1, high)
        return low if low <= self.shards else None


def _request(site: Site, gpu_type: str) -> str:
    """Where slurm.conf lists shards without a type, a job that names one gets no step."""
    listed = ",".join(site.conf.every("Gres")).lower() if site.conf else ""
    typeless = re.search(r"\bshard:\d+[kmg]?(,|$)", listed) and f"shard:{gpu_type.lower()}:" not in listed
    return f"shard:{gpu_type}" if gpu_type and not typeless else "shard"


def kinds(site: Site, settings: Settings, nodes: list[listing.Node]) -> list[Kind]:
    found: dict[tuple[str, int, int], Kind] = {}
    for node in nodes:
        devices = site.devices(node.name, settings).find(lambda: node.gres)  # noqa: B023 (it is called at once)
        for index in (index for index, device in enumerate(devices) if device.shards):
            gpu = allocation.held_gpu(index, None, devices, settings)
            key = (gpu.type, gpu.total, gpu.memory)
            if key not in found:
                found[key] = Kind(*key, _request(site, gpu.type))
            found[key].nodes += [node.name] * (node.name not in found[key].nodes[-1:])
            found[key].partitions.update(node.partitions)
    return [found[key] for key in sorted(found)]
