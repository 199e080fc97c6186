"""`shardguard fit`."""

from __future__ import annotations

import argparse
import sys

from ..errors import ShareError, SlurmError
from ..settings import Settings
from ..sizing import asking
from ..sizing.kinds import Kind, kinds
from ..slurm import listing
from ..slurm.site import Site
from ..text import plain
from .exits import FOUND, OK
from .output import Screen, mib, print_json, table


def _nodes(
    site: Site, settings: Settings, only: str | None, notes: list[str], may_guess: bool
) -> list[listing.Node]:
    try:
        return [node for node in site.nodes() if only in (None, node.name)]
    except SlurmError as error:
        here = site.find_node(only, settings, ask=False)
        if not may_guess or not here or not site.inventory(here, settings):
            raise
        notes.append(f"these are only the GPUs of {here}: {error}")
        return [listing.Node(here, here, "", [])]


def _answer(
    kind: Kind, others: list[Kind], args: argparse.Namespace, settings: Settings
) -> dict[str, object]:
    """The count must be enough on every GPU that the same request may be given."""
    own = kind.fewest(args.size, args.procs, settings)
    rivals = [other for other in others if kind.request in ("shard", other.request)]
    needs = [(other.fewest(args.size, args.procs, settings) or other.shards + 1) for other in rivals]
    safe = bool(own) and max(needs) <= kind.shards
    shards = max(needs) if safe else own
    return {
        "type": kind.type,
        "memory_bytes": kind.memory or None,
        "shards_per_gpu": kind.shards,
        "partitions": sorted(kind.partitions),
        "nodes": kind.nodes,
        "shards": shards,
        "gres": f"--gres={kind.request}:{shards}" if shards else None,
        "cap_bytes": kind.cap(shards, args.procs, settings) if shards else None,
        "whole_gpu": shards == kind.shards,
        "only_on_these_nodes": bool(own) and not safe,
    }


def _row(kind: Kind, answer: dict[str, object]) -> list[object]:
    cap = answer["cap_bytes"]
    if isinstance(cap, int):
        ask, gives = str(answer["gres"]), "none: the whole GPU" if answer["whole_gpu"] else mib(cap)
        if answer["only_on_these_nodes"]:
            ask += f" on {', '.join(kind.nodes[:3])}{', ...' * (len(kind.nodes) > 3)}; other GPUs give less"
    else:
        ask, gives = "too small" if kind.memory else "size unknown", ""
    return [
        kind.type or "-",
        mib(kind.memory or None),
        kind.shards,
        ask,
        gives,
        ",".join(sorted(kind.partitions)),
    ]


def _print_flags(found: list[Kind], args: argparse.Namespace, settings: Settings, spans: bool) -> int:
    """Standard output has the flags or nothing, since a script puts it on a command line."""
    try:
        gres = asking.for_job(found, asking.Need(args.size, args.procs or 1, settings), spans)
    except asking.NoFit as error:
        print(f"shardguard: {plain(str(error))}", file=sys.stderr)
        return FOUND
    print(f"--gres={gres}" + f" --shardguard=procs={args.procs}" * bool(args.procs))
    return OK


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    settings = site.settings()
    notes: list[str] = []
    # One node's GPUs are no answer for a request that may land on any node.
    nodes = _nodes(site, settings, args.node, notes, may_guess=not (args.flags or args.partition))
    found = kinds(site, settings, asking.in_partitions(nodes, args.partition) if args.partition else nodes)
    if not found:
        where = f"the node {args.node}" if args.node else "any node"
        where += f" in {','.join(args.partition)}" if args.partition else ""
        raise ShareError(f"Slurm lists no shards on {where}; `sinfo -N -o '%N %G'` shows what it has")
    if args.flags:
        return _print_flags(found, args, settings, asking.may_span(site))
    args.procs = args.procs or 1
    answers = [_answer(kind, found, args, settings) for kind in found]
    fits = any(answer["gres"] for answer in answers)
    if not all(kind.memory for kind in found):
        notes.append(asking.NO_SIZES)
    elif not fits:
        largest = mib(max(kind.memory for kind in found))
        notes.append(f"no GPU is large enough for {mib(args.size * args.procs)}; the largest has {largest}")

    if args.json:
        print_json(
            {"size_bytes": args.size, "procs": args.procs, "fits": fits, "gpus": answers, "notes": notes}
        )
    else:
        screen = Screen()
        headers = ("GPU", ">MEMORY", ">SHARDS", "ASK FOR", ">CAP", "PARTITIONS")
        screen.show(table(headers, map(_row, found, answers)))
        for note in notes:
            screen.say(f"shardguard: {note}")
    return OK if fits else FOUND
