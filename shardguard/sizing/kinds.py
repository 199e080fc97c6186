"""The kinds of GPU in the cluster, and the cap that some shards of each kind give."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..plan import Gpu
from ..settings import Settings
from ..slurm import allocation, listing
from ..slurm.site import Site
from . import advice


@dataclass
class Kind:
    """GPUs that are alike to a user."""

    type: str
    shards: int
    memory: int  # 0 where unknown
    request: str  # "shard:a100", or "shard" where Slurm takes no type
    nodes: list[str] = field(default_factory=list)
    partitions: set[str] = field(default_factory=set)
    supposed: bool = False  # it has no shards, and `shards` is how many it might be given

    def gpu(self, shards: int, procs: int = 1) -> Gpu:
        """As a job with so many shards holds it."""
        return Gpu("", "", self.memory, self.shards, shards, shards, procs)

    def cap(self, shards: int, procs: int, settings: Settings) -> int:
        """Of each process. All the shards bring no cap, and the whole memory."""
        return advice.room(self.gpu(shards, procs), shards, settings.headroom)

    def fewest(self, size: int, procs: int, settings: Settings) -> int | None:
        return advice.fewest_shards(size, self.gpu(1, procs), settings.headroom)


def request_name(site: Site, gpu_type: str) -> str:
    """Where slurm.conf lists shards without a type, a job that names one gets no step."""
    listed = ",".join(site.conf.every("Gres")).lower() if site.conf else ""
    typeless = re.search(r"\bshard:\d+[kmg]?(,|$)", listed) and f"shard:{gpu_type.lower()}:" not in listed
    return f"shard:{gpu_type}" if gpu_type and not typeless else "shard"


def kinds(site: Site, settings: Settings, nodes: list[listing.Node]) -> list[Kind]:
    found: dict[tuple[str, int, int], Kind] = {}
    for node in nodes:
        devices = site.devices(node, settings)
        for index in (index for index, device in enumerate(devices) if device.shards):
            gpu = allocation.held_gpu(index, None, devices, settings)
            key = (gpu.type, gpu.total, gpu.memory)
            if key not in found:
                found[key] = Kind(*key, request_name(site, gpu.type))
            found[key].nodes += [node.name] * (node.name not in found[key].nodes[-1:])
            found[key].partitions.update(node.partitions)
    return [found[key] for key in sorted(found)]
