"""From a size to the one `--gres=shard:…` that is enough on whichever GPU Slurm then gives the job."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..errors import ShareError
from ..settings import Settings
from ..sizes import describe
from ..slurm import listing
from ..slurm.site import Site
from ..text import quote
from . import advice
from .kinds import Kind

ANY_TYPE = "shard"
MOST_WASTE = 2  # times the shards that a job needs on the GPU where it lands
NO_SIZES = "the size of some GPUs is unknown here; the admin can run `shardguard setup`, or set gpu_memory="
NO_LAYOUT = (
    "how the shards lie on some nodes' GPUs is unknown here; the admin can run `shardguard setup`, "
    "or set shard_layouts="
)
NOT_TOLD_APART = (
    "no request is sure to give that size, since Slurm does not tell the GPUs that have it from those "
    "that do not; choose nodes or a partition from those that `shardguard fit SIZE` lists"
)


class Need(NamedTuple):
    size: int  # for each process
    procs: int
    settings: Settings

    def on(self, kind: Kind) -> int | None:
        """The fewest shards. None where the GPU is too small, or its size or its shards are unknown."""
        gpu = kind.gpu(1, self.procs)
        return None if kind.is_guess else advice.fewest_shards(self.size, gpu, self.settings.headroom)


class Offer(NamedTuple):
    request: str
    shards: int
    kinds: list[Kind]  # those on which it can land; none if the request is not sure to give the size

    def flag(self, spans: bool) -> str:
        """Where Slurm may take a job's shards from several GPUs, it still takes each task's from one."""
        if spans and self.shards > 1:
            return f"--tres-per-task=gres/{self.request}:{self.shards}"
        return f"--gres={self.request}:{self.shards}"


def in_partitions(nodes: list[listing.Node], names: Collection[str], default: str) -> list[listing.Node]:
    """Without `names`, the `default`. If that has no shards, a job_submit plugin may yet choose any."""
    if not names:
        usual = [node for node in nodes if default in node.partitions]
        return usual if any("shard:" in node.gres for node in usual) else nodes
    known = {name for node in nodes for name in node.partitions}
    for name in names:
        if name not in known:
            raise ShareError(f"Slurm lists no partition {quote(name)}; it has {', '.join(sorted(known))}")
    return [node for node in nodes if not set(names).isdisjoint(node.partitions)]


def may_span(site: Site) -> bool:
    """Whether Slurm may take a job's shards from several GPUs of a node."""
    return bool(site.conf and "multiple_sharing_gres_pj" in site.conf.get("SelectTypeParameters").lower())


def offer(request: str, kinds: Sequence[Kind], need: Need) -> Offer:
    """The fewest shards that are enough on every GPU that has so many. Slurm passes over the other GPUs."""
    rivals = [kind for kind in kinds if request in (ANY_TYPE, kind.request)]
    shards = max(need.on(kind) or kind.most + 1 for kind in rivals)
    return Offer(request, shards, [kind for kind in rivals if shards <= kind.most])


def obstacle(kinds: Sequence[Kind], need: Need) -> str:
    """That something about these GPUs is unknown, or that all are too small; otherwise nothing."""
    if not all(kind.memory for kind in kinds):
        return NO_SIZES
    if any(kind.is_guess for kind in kinds):
        return NO_LAYOUT
    if any(map(need.on, kinds)):
        return ""
    wanted, largest = describe(need.size * need.procs), describe(max(kind.memory for kind in kinds))
    return f"no GPU is large enough for {wanted}; the largest that this job can get has {largest}"


def for_job(
    kinds: Sequence[Kind], need: Need, named: Collection[str] = (), least_nodes: int = 1
) -> list[Offer]:
    """The requests that are sure to give the size, the best first.

    `kinds` are all that the job can get, and `named` are nodes that it names or has reserved. Of the requests
    that can run and waste little, the best opens the most nodes to the job.
    """

    def rank(offer: Offer) -> tuple[int, ...]:
        nodes = {node for kind in offer.kinds for node in kind.nodes}
        needed = [need.on(kind) or 0 for kind in offer.kinds]
        return (
            -len(nodes.intersection(named)),
            len(nodes) < least_nodes,
            offer.shards > MOST_WASTE * min(needed),
            offer.shards not in needed,  # so many only pass over a small GPU
            -len(nodes),
            max(kind.memory * offer.shards // kind.shards for kind in offer.kinds),
            offer.request == ANY_TYPE,
        )

    requests = sorted({ANY_TYPE, *(kind.request for kind in kinds)})
    offers = [made for request in requests if (made := offer(request, kinds, need)).kinds]
    if not offers:
        raise ShareError(obstacle(kinds, need) or NOT_TOLD_APART)
    return sorted(offers, key=rank)


def for_step(held: Sequence[tuple[Kind, int]], need: Need) -> Offer:
    """`held` has the job's shards on each of its GPUs. A step that names no type gets the job's."""
    kinds = [kind for kind, _ in held]
    if (why := obstacle(kinds, need)) in (NO_SIZES, NO_LAYOUT):
        raise ShareError(why)
    found = offer(ANY_TYPE, kinds, need)
    if any(found.shards > count for _, count in held):
        least = min(kind.cap(count, need.procs, need.settings) for kind, count in held)
        raise ShareError(
            f"a step can have only its job's shards, which give {describe(least)} per process; "
            "ask for more with the job"
        )
    return found
