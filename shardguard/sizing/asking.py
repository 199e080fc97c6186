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
NO_SIZES = "the size of some GPUs is unknown here; the admin can set gpu_memory= on the plugstack line"
NOT_TOLD_APART = (
    "no request is sure to give that size, since Slurm does not tell the GPUs that have it from those "
    "that do not; choose nodes or a partition from those that `shardguard fit SIZE` lists"
)


class NoFit(ShareError):
    """No request is sure to give the size."""


class Need(NamedTuple):
    size: int  # for each process
    procs: int
    settings: Settings

    def on(self, kind: Kind) -> int | None:
        """The fewest shards. None where the GPU is too small, or its size is unknown."""
        return advice.fewest_shards(self.size, kind.gpu(1, self.procs), self.settings.headroom)


class Offer(NamedTuple):
    request: str
    shards: int
    kinds: list[Kind]  # those on which it can land; none if the request is not sure to give the size


def in_partitions(nodes: Sequence[listing.Node], names: Collection[str]) -> list[listing.Node]:
    known = {name for node in nodes for name in node.partitions}
    for name in names:
        if name not in known:
            raise ShareError(f"Slurm lists no partition {quote(name)}; it has {', '.join(sorted(known))}")
    return [node for node in nodes if any(name in node.partitions for name in names)]


def may_span(site: Site) -> bool:
    """Whether Slurm may take a job's shards from several GPUs of a node."""
    return bool(site.conf and "multiple_sharing_gres_pj" in site.conf.get("SelectTypeParameters").lower())


def offer(request: str, kinds: Sequence[Kind], need: Need, spans: bool) -> Offer:
    """The fewest shards that are enough on every GPU that has so many. Slurm passes over the other GPUs."""
    rivals = [kind for kind in kinds if request in (ANY_TYPE, kind.request)]
    shards = max(need.on(kind) or kind.shards + 1 for kind in rivals)
    hosts = [kind for kind in rivals if shards <= kind.shards]
    return Offer(request, shards, [] if spans and hosts != rivals else hosts)


def obstacle(kinds: Sequence[Kind], need: Need) -> str:
    """That the size of some of these GPUs is unknown, or that all are too small; otherwise nothing."""
    if not all(kind.memory for kind in kinds):
        return NO_SIZES
    if any(map(need.on, kinds)):
        return ""
    wanted, largest = describe(need.size * need.procs), describe(max(kind.memory for kind in kinds))
    return f"no GPU is large enough for {wanted}; the largest that this job can get has {largest}"


def for_job(
    kinds: Sequence[Kind], need: Need, spans: bool, named: Collection[str] = (), least_nodes: int = 1
) -> str:
    """Such as 'shard:a100:2'. `kinds` are all that the job can get, and `named` are nodes that it must have.

    Of the requests that can run and waste little, it is the one that opens the most nodes to the job.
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
    offers = [made for request in requests if (made := offer(request, kinds, need, spans)).kinds]
    if not offers:
        raise NoFit(obstacle(kinds, need) or NOT_TOLD_APART)
    best = min(offers, key=rank)
    return f"{best.request}:{best.shards}"


def for_step(held: Sequence[tuple[Kind, int]], need: Need) -> str:
    """`held` has the job's shards on each of its GPUs. A step that names no type gets the job's."""
    if not all(kind.memory for kind, _ in held):
        raise NoFit(NO_SIZES)
    shards = max(need.on(kind) or kind.shards + 1 for kind, _ in held)
    if any(shards > count for _, count in held):
        least = min(kind.cap(count, need.procs, need.settings) for kind, count in held)
        raise NoFit(
            f"a step can have only its job's shards, which give {describe(least)} per process; "
            "ask for more with the job"
        )
    return f"{ANY_TYPE}:{shards}"
