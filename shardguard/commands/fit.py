"""`shardguard fit`."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ..errors import ShareError, SlurmError
from ..settings import Settings
from ..sizing import asking
from ..sizing.kinds import Kind, kinds
from ..slurm import listing
from ..slurm.site import Site
from ..text import listed, plain
from .exits import FOUND, OK
from .output import Screen, mib, print_json, table


def _nodes(site: Site, settings: Settings, args: argparse.Namespace, notes: list[str]) -> list[listing.Node]:
    """With --flags, those that `--shard-mem` would consider."""
    try:
        nodes, default = site.nodes_and_default()
    except SlurmError as error:
        here = site.find_node(args.node, settings, ask=False)
        # One node's GPUs are no answer for a request that may land on any node.
        if args.flags or args.partition or not here or not site.inventory(here, settings):
            raise
        notes.append(f"these are only the GPUs of {here}: {error}")
        return [listing.Node(here, "", [])]
    nodes = [node for node in nodes if args.node in (None, node.name)]
    return asking.in_partitions(nodes, args.partition, default if args.flags else "")


def _answer(kind: Kind, need: asking.Need, offer: asking.Offer, spans: bool) -> dict[str, Any]:
    """Where the `offer` cannot land on this kind, the count is one that is enough on its nodes alone."""
    shards = offer.shards if kind in offer.kinds else need.on(kind)
    return {
        "type": kind.type,
        "memory_bytes": kind.memory or None,
        "shards_per_gpu": kind.shards,
        "partitions": kind.partitions,
        "nodes": kind.nodes,
        "shards": shards,
        "gres": offer._replace(shards=shards).flag(spans) if shards else None,
        "cap_bytes": kind.cap(shards, need.procs, need.settings) if shards else None,
        "whole_gpu": (shards or 0) >= kind.shards,
        "only_on_these_nodes": bool(shards) and kind not in offer.kinds,
    }


def _row(kind: Kind, answer: dict[str, Any]) -> list[object]:
    ask, gives = answer["gres"], "none: the whole GPU" if answer["whole_gpu"] else mib(answer["cap_bytes"])
    if not ask:
        ask, gives = "size unknown" if not kind.memory else "too small", ""
        ask = "layout unknown" if kind.memory and kind.is_guess else ask
    elif answer["only_on_these_nodes"]:
        ask += f" on {listed(list(kind.nodes), 3)}; other GPUs give less"
    return [kind.type or "-", mib(kind.memory or None), kind.shards, ask, gives, ",".join(kind.partitions)]


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    settings = site.settings()
    notes: list[str] = []
    found = kinds(site, settings, _nodes(site, settings, args, notes))
    if not found:
        where = f"the node {args.node}" if args.node else "any node"
        where += f" in {','.join(args.partition)}" if args.partition else ""
        raise ShareError(f"Slurm lists no shards on {where}; `sinfo -N -o '%N %G'` shows what it has")
    need, spans = asking.Need(args.size, args.procs or 1, settings), asking.may_span(site)
    if args.flags:  # standard output has the flags or nothing, since a script puts it on a command line
        try:
            flag = asking.for_job(found, need)[0].flag(spans)
        except ShareError as error:
            print(f"shardguard: {plain(str(error))}", file=sys.stderr)
            return FOUND
        print(f"{flag} --shardguard=procs={args.procs}" if args.procs else flag)
        return OK

    answers = [_answer(kind, need, asking.offer(kind.request, found, need), spans) for kind in found]
    fits = any(answer["gres"] for answer in answers)
    if obstacle := asking.obstacle(found, need):
        notes.append(obstacle)

    if args.json:
        answer = {"size_bytes": need.size, "procs": need.procs, "fits": fits, "gpus": answers, "notes": notes}
        print_json(answer)
    else:
        screen = Screen()
        headers = ("GPU", ">MEMORY", ">SHARDS", "ASK FOR", ">CAP", "PARTITIONS")
        screen.show(table(headers, map(_row, found, answers)))
        for note in notes:
            screen.say(f"shardguard: {note}")
    return OK if fits else FOUND
