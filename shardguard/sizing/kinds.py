"""The kinds of GPU in the cluster, and the cap that some shards of each kind give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..inventory.device import Device
from ..plan import Gpu
from ..settings import Settings
from ..slurm import allocation, listing
from ..slurm.site import Site
from . import advice, layouts
from .requests import gres_name

MIG_TYPE = re.compile(r"\d+g\.\d+gb", re.IGNORECASE)
LAYOUT = re.compile(r"shard:[^:]*|/\d+")  # what is left of GresUsed without the jobs


class Kind(NamedTuple):
    """GPUs that are alike to a user."""

    type: str
    shards: int
    memory: int  # 0 where unknown
    request: str  # "shard:a100", or "shard" where Slurm takes no type
    supposed: bool = False  # it has no shards, and `shards` is how many it might be given
    nodes: Sequence[str] = ()
    partitions: Sequence[str] = ()
    most: int = 0  # Slurm gives a job no more shards on one of them
    is_guess: bool = False  # their layout is unknown, and `shards` is from an even spread

    def gpu(self, shards: int, procs: int = 1) -> Gpu:
        """As a job with so many shards holds it."""
        return Gpu("", "", self.memory, self.shards, shards, shards, procs)

    def cap(self, shards: int, procs: int, settings: Settings) -> int:
        """Of each process. All the shards bring no cap, and the whole memory."""
        return advice.room(self.gpu(shards, procs), shards, settings.headroom)


def request_name(site: Site, gpu_type: str) -> str:
    """Where slurm.conf lists shards without a type, a job that names one gets no step."""
    listed = ",".join(site.conf.every("Gres")).lower() if site.conf else ""
    typeless = layouts.TYPELESS.search(listed) and f"shard:{gpu_type.lower()}:" not in listed
    return f"shard:{gpu_type}" if gpu_type and not typeless else "shard"


def _devices(
    site: Site, settings: Settings, node: listing.Node, lines: layouts.GresConf
) -> list[tuple[Device, int]]:
    """Those that the node may have, each with 0, or if its count is a guess, with the most it can be."""
    if kept := site.inventory(node.name, settings):
        return [(device, 0) for device in kept.devices]
    return [
        (Device(shards or min(most, 1), gpu_type, mig=bool(MIG_TYPE.search(gpu_type))), most)
        for (gpu_type, counts), most in layouts.possible(node, lines, settings.shard_layouts)
        for shards in counts
    ]


def kinds(site: Site, settings: Settings, nodes: list[listing.Node], supposed_shards: int = 0) -> list[Kind]:
    """A GPU without shards is left out, unless it is to be judged as if it had `supposed_shards`."""
    local = {path.parent.name for path in Path(settings.state_dir).glob("*/inventory")}
    lines = {} if settings.shard_layouts else layouts.gres_conf(site.conf)  # that setting is its digest
    alike: dict[object, dict[str, listing.Node]] = {}  # thousands of nodes have a few layouts
    for node in nodes:
        key = (node.gres, *LAYOUT.findall(node.used), *map(id, lines.get(node.name, ())))
        alike.setdefault(node.name if node.name in local else key, {})[node.name] = node
    hosts: dict[tuple[str, int, int, int, bool], dict[str, listing.Node]] = {}
    for own in alike.values():
        for device, most in _devices(site, settings, next(iter(own.values())), lines):
            given = settings.shards_per_gpu.get(device.type)
            shards = device.shards and (given or device.shards)
            memory = allocation.memory_of(device, device.type, settings)
            if shards or supposed_shards:
                facts = (device.type, shards, memory, most or device.shards, bool(most and not given))
                hosts.setdefault(facts, {}).update(own)
    found = []
    for (gpu_type, shards, memory, most, is_guess), own in sorted(hosts.items()):
        partitions = sorted({name for node in own.values() for name in node.partitions})
        request = request_name(site, gpu_type) if shards else gres_name(gpu_type)
        count = shards or supposed_shards
        found.append(
            Kind(gpu_type, count, memory, request, not shards, list(own), partitions, most, is_guess)
        )
    return found
