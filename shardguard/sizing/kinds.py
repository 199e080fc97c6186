"""The kinds of GPU in the cluster, and the cap that some shards of each kind give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..plan import Gpu
from ..settings import Settings
from ..slurm import allocation, listing
from ..slurm.site import Site
from . import advice
from .requests import gres_name


class Kind(NamedTuple):
    """GPUs that are alike to a user."""

    type: str
    shards: int
    memory: int  # 0 where unknown
    request: str  # "shard:a100", or "shard" where Slurm takes no type
    supposed: bool = False  # it has no shards, and `shards` is how many it might be given
    nodes: Sequence[str] = ()
    partitions: Sequence[str] = ()

    def gpu(self, shards: int, procs: int = 1) -> Gpu:
        """As a job with so many shards holds it."""
        return Gpu("", "", self.memory, self.shards, shards, shards, procs)

    def cap(self, shards: int, procs: int, settings: Settings) -> int:
        """Of each process. All the shards bring no cap, and the whole memory."""
        return advice.room(self.gpu(shards, procs), shards, settings.headroom)


def request_name(site: Site, gpu_type: str) -> str:
    """Where slurm.conf lists shards without a type, a job that names one gets no step."""
    listed = ",".join(site.conf.every("Gres")).lower() if site.conf else ""
    typeless = re.search(r"\bshard:\d+[kmg]?(,|$)", listed) and f"shard:{gpu_type.lower()}:" not in listed
    return f"shard:{gpu_type}" if gpu_type and not typeless else "shard"


def kinds(site: Site, settings: Settings, nodes: list[listing.Node], supposed_shards: int = 0) -> list[Kind]:
    """A GPU without shards is left out, unless it is to be judged as if it had `supposed_shards`."""
    hosts: dict[tuple[str, int, int], dict[str, listing.Node]] = {}
    for node in nodes:
        for device in site.devices(node, settings):
            shards = device.shards and (settings.shards_per_gpu.get(device.type) or device.shards)
            memory = allocation.memory_of(device, device.type, settings)
            if shards or supposed_shards:
                hosts.setdefault((device.type, shards, memory), {})[node.name] = node
    found = []
    for (gpu_type, shards, memory), own in sorted(hosts.items()):
        partitions = sorted({name for node in own.values() for name in node.partitions})
        request = request_name(site, gpu_type) if shards else gres_name(gpu_type)
        count = shards or supposed_shards
        found.append(Kind(gpu_type, count, memory, request, not shards, list(own), partitions))
    return found
