"""Which kind of GPU a job had, from its nodes. Slurm's accounting does not say."""

from __future__ import annotations

from ..settings import Settings
from ..sizing.kinds import Kind, kinds
from ..slurm import hostlist, listing
from ..slurm.sacct import JobRow
from ..slurm.site import Site


class Cards:
    def __init__(self, site: Site, settings: Settings, nodes: list[listing.Node], shards: int) -> None:
        """A GPU that has no shards is judged as if it had `shards`."""
        self.settings, self.shards = settings, shards
        self._sharded: dict[str, list[Kind]] = {}
        self._plain: dict[str, list[Kind]] = {}
        self._requests: dict[str, str] = {}
        for kind in kinds(site, settings, nodes):
            self._requests[kind.type] = kind.request
            for name in kind.nodes:
                self._sharded.setdefault(name, []).append(kind)
        for node in nodes:
            devices = site.devices(node, settings)
            plain = {(device.type, device.memory) for device in devices if not device.shards}
            self._plain[node.name] = [self.kind(gpu_type, 0, memory) for gpu_type, memory in plain]

    def kind(self, gpu_type: str, shards: int, memory: int) -> Kind:
        request = self._requests.get(gpu_type) or f"shard{':' * bool(gpu_type)}{gpu_type}"
        kind = Kind(
            gpu_type, shards or self.shards, self.settings.gpu_memory.get(gpu_type) or memory, request
        )
        kind.supposed = not shards
        return kind

    def of(self, job: JobRow) -> Kind | None:
        """None where the job may have had GPUs that differ, or its nodes are gone."""
        found: dict[tuple[int, int], Kind] = {}
        for node in hostlist.expand(job.node_list):
            if node not in self._plain:
                return None
            for kind in self._sharded.get(node, []) + ([] if job.held.shards else self._plain[node]):
                if job.held.type.lower() in ("", kind.type.lower()):
                    found[kind.memory, kind.shards] = kind
        return found.popitem()[1] if len(found) == 1 else None
