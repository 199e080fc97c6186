"""`--shard-mem=SIZE`. spank/shard_mem.c runs this for srun, sbatch and salloc:

    python -c PROGRAM LIBRARY size 10G option procs=2 partition gpu gres gres/nvme:1 -- PLUGSTACK_WORDS...

It prints the whole of the new `--gres` and a NUL, or else says on standard error why there is none.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence

from .. import option
from ..errors import ShardguardError, ShareError
from ..settings import Settings
from ..sizes import is_count, parse_size
from ..slurm import gres, hostlist, listing, scontrol
from ..slurm.site import Site
from ..text import plain, quote
from . import asking
from .kinds import Kind, kinds

TIMEOUT = 60  # seconds; under its rate limit, Slurm makes a client wait
PREFIX = re.compile(r"^gres[:/]")  # Slurm puts it before each entry, with ':' until 23.02
WHOLE_GPUS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")


def _size(text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise ShareError(f"{error}, not {quote(text)}") from None
    if not size:
        raise ShareError("expected a size above 0")
    return size


def _other_gres(given: Mapping[str, str]) -> list[str]:
    """The entries of the job's own --gres, unless the request already says what GPU it wants."""
    entries = {
        flag: [PREFIX.sub("", entry) for entry in given.get(flag, "").split(",") if entry]
        for flag in ("gres", "tres-per-task")
    }
    clashes = [f"--{flag}={given[flag]}" for flag in WHOLE_GPUS if given.get(flag)]
    for flag, listed in entries.items():
        clashes += [f"--{flag}={e}" for e in listed if re.match(r"(shard|gpu|mps|none)($|[:=])", e.lower())]
    if clashes:
        raise ShareError(f"it chooses the job's shards, so it cannot go with {quote(clashes[0])}; drop one")
    return entries["gres"]


def _has_features(node: listing.Node, constraint: str) -> bool:
    """For 'a&b' and 'a|b'. Any node may serve a constraint with counts or brackets."""
    if re.fullmatch(r"[\w.=-]+([&,][\w.=-]+)*", constraint):
        return set(re.split("[&,]", constraint)) <= set(node.features)
    if re.fullmatch(r"[\w.=|-]+", constraint):
        return bool(set(constraint.split("|")) & set(node.features))
    return True


def _is_confined(given: Mapping[str, str], named: Sequence[str]) -> bool:
    """Slurm adds nodes to those of --nodelist, if the job asks for more nodes or has tasks for them."""
    most = given.get("nodes", "").rpartition("-")[2] or given.get("ntasks", "1")
    return bool(named) and is_count(most) and int(most) <= len(named)


def _for_job(site: Site, given: Mapping[str, str], need: asking.Need) -> str:
    nodes, default = listing.nodes_and_default(site.timeout)
    if partitions := [name for name in given.get("partition", "").split(",") if name]:
        nodes = asking.in_partitions(nodes, partitions)
    elif any("shard:" in node.gres for node in nodes if default in node.partitions):
        nodes = asking.in_partitions(nodes, [default])  # otherwise a job_submit plugin may yet choose one
    named = hostlist.expand(given.get("nodelist", ""))
    allowed = set(named if _is_confined(given, named) else (node.name for node in nodes))
    allowed -= set(hostlist.expand(given.get("exclude", "")))
    nodes = [n for n in nodes if n.name in allowed and _has_features(n, given.get("constraint", ""))]
    if found := kinds(site, need.settings, nodes):
        least = given.get("nodes", "").partition("-")[0]
        return asking.for_job(found, need, asking.may_span(site), named, int(least) if is_count(least) else 1)
    raise ShareError("none of the nodes that this job can get has shards; `shardguard fit SIZE` lists some")


def _for_step(site: Site, given: Mapping[str, str], need: asking.Need) -> str:
    parts = scontrol.by_node(int(given["jobid"]), site.timeout)
    groups = hostlist.expand(f"[{given.get('het-group') or 0}]")
    parts = [part for n, part in enumerate(parts) if str(n) in groups] or parts[:1]
    names = {name for part in parts for name in part}
    found = kinds(site, need.settings, [node for node in site.nodes() if node.name in names])
    held: list[tuple[Kind, int]] = []
    for node, job in (pair for part in parts for pair in part.items()):
        for shards in gres.job_shards(job.detail).values():
            here = [kind for kind in found if node in kind.nodes]
            alike = [k for k in here if shards.type in ("", k.type) and shards.total in (0, k.shards)]
            held += [(kind, shards.held) for kind in alike or here]
    if not held:
        raise ShareError(f"a step can have only its job's shards, and job {given['jobid']} has none")
    return asking.for_step(held, need)


def answer(given: Mapping[str, str], words: Sequence[str]) -> str:
    size, others = _size(given["size"]), _other_gres(given)
    request = option.parse(given["option"] or os.environ.get(option.TWIN, ""))
    need = asking.Need(size, (request and request.procs) or 1, Settings(words))
    site = Site(None, TIMEOUT)
    cluster = given.get("clusters") or given.get("cluster")
    if cluster and site.conf and cluster.lower() != site.conf.get("ClusterName").lower():
        raise ShareError(
            f"it knows only this cluster's GPUs, not those of {quote(cluster)}; use --gres=shard:N"
        )
    shards = (_for_step if is_count(given.get("jobid", "")) else _for_job)(site, given, need)
    return ",".join([*others, shards])


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every command seems to succeed
    words = iter(sys.argv[2:])
    given = {name: next(words) for name in iter(words.__next__, "--")}
    try:
        sys.stdout.buffer.write(os.fsencode(answer(given, list(words))) + b"\0")
    except (ShardguardError, OSError) as error:
        sys.exit(f"shardguard: --shard-mem is refused: {plain(str(error))}")
