"""Which kind of GPU a job had. Slurm's accounting does not say."""

from __future__ import annotations

from ..inventory.device import Device
from ..settings import Settings
from ..sizing.kinds import Kind, kinds
from ..sizing.requests import gres_name
from ..slurm import allocation, hostlist
from ..slurm.sacct import JobRow
from ..slurm.site import Site


class Cards:
    def __init__(self, site: Site, settings: Settings, supposed_shards: int) -> None:
        self.settings, self._supposed_shards = settings, supposed_shards
        nodes = site.nodes()
        found = kinds(site, settings, nodes, supposed_shards)
        self._by_type = {kind.type.lower(): kind for kind in found if not kind.supposed}
        self._by_node: dict[str, list[Kind]] = {node.name: [] for node in nodes}
        for kind in found:
            for name in kind.nodes:
                self._by_node[name].append(kind)

    def as_measured(self, gpu_type: str, shards: int, memory: int) -> Kind:
        known = self._by_type.get(gpu_type.lower())  # slurmdbd has a note in lower case
        gpu_type, request = (known.type, known.request) if known else (gpu_type, gres_name(gpu_type))
        memory = allocation.memory_of(Device(shards, memory=memory), gpu_type, self.settings)
        return Kind(gpu_type, shards or self._supposed_shards, memory, request, supposed=not shards)

    def of(self, job: JobRow) -> Kind | None:
        """By its nodes. None where the job may have had GPUs that differ, or its nodes are gone."""
        found: dict[tuple[int, int], Kind] = {}
        for node in hostlist.expand(job.node_list):
            if node not in self._by_node:
                return None
            for kind in self._by_node[node]:
                could_serve = not (job.held.shards and kind.supposed)
                if could_serve and job.held.type.lower() in ("", kind.type.lower()):
                    found[kind.memory, kind.shards] = kind
        return found.popitem()[1] if len(found) == 1 else None
