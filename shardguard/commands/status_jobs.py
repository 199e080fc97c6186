"""`shardguard status JOBID` and `status --me`."""

from __future__ import annotations

import argparse
import os
import re
import time
from collections.abc import Iterator
from dataclasses import asdict

from ..errors import ShareError, SlurmError
from ..slurm import hostlist, listing
from ..slurm.site import Site
from . import live_use
from .exits import FAILED, OK
from .live_use import JobUse
from .output import Screen, mib, print_json, table
from .status import bar, remark, shorten

HEADERS = ("JOB", "NAME", "NODE", "GPU", ">SHARDS", ">USED", ">BUDGET", "", "")
MOST_NAMED = 5  # jobs or nodes in a note


def _chosen(args: argparse.Namespace) -> list[JobUse]:
    """`--me` starts no step in a job without shards."""
    if args.me:
        jobs = [job for job in listing.running_of(args.timeout, os.getuid()) if _asked_for("shard", job)]
    else:
        jobs = [job for job in listing.running(args.timeout, args.job) if _asked_for("shard|gpu", job)]
        if not jobs:
            raise ShareError(f"job {args.job} asked for no GPU and no shards")
    uses = [JobUse(job, hostlist.expand(job.hosts)) for job in jobs]
    if args.node:
        uses = [JobUse(use.job, [args.node]) for use in uses if args.node in use.nodes]
        if args.job and not uses:
            raise SlurmError(f"job {args.job} does not run on {args.node}, but on {jobs[0].hosts}")
    return sorted(uses, key=lambda use: [*map(int, re.findall(r"\d+", use.job.label))])


def _asked_for(names: str, job: listing.Listed) -> bool:
    return bool(re.search(rf"gres[:/]({names})\b", job.asked))


def _as_json(use: JobUse) -> dict[str, object]:
    return {
        "id": use.job.id,
        "label": use.job.label,
        "name": use.name,
        "uid": use.job.uid,
        "state": use.job.state,
        "nodes": use.nodes,
        "gpus": [asdict(gpu) for node in use.nodes for gpu in use.gpus.get(node, ())],
        "problems": use.problems,
    }


def _rows(use: JobUse, screen: Screen) -> Iterator[list[object]]:
    for node in use.nodes:
        start = [use.job.label, shorten(use.name or "", screen), node]
        if not use.gpus.get(node):
            unknown = node in use.problems
            yield [*start, "", "", "?" if unknown else "-", "", "", "no process on a GPU" * (not unknown)]
        for gpu in use.gpus.get(node, ()):
            yield [
                *start,
                (gpu.uuid or "")[:12] if gpu.index is None else f"{gpu.index} {gpu.type}",
                f"{gpu.shards}/{gpu.shards_per_gpu}" if gpu.shards else "-",
                mib(gpu.used_bytes),
                "-" if gpu.policy == "no_shards" else mib(gpu.budget_bytes),
                bar(gpu.used_bytes, gpu.budget_bytes, gpu.over, screen),
                remark(gpu.over, gpu.budget_bytes, gpu.policy),
            ]


def _notes(uses: list[JobUse]) -> Iterator[str]:
    """One for each cause, however many jobs it concerns."""
    places: dict[str, list[str]] = {}
    for use in uses:
        for node, problem in use.problems.items():
            places.setdefault(problem, []).append(f"job {use.job.label} on {node}")
    for problem, named in places.items():
        more = f" and {len(named) - MOST_NAMED} more" * (len(named) > MOST_NAMED)
        yield f"{', '.join(named[:MOST_NAMED])}{more}: {problem}"


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    here = site.find_node(None, site.settings(), ask=False)
    uses = _chosen(args)
    live_use.read(site, uses, here, args.tolerance)
    screen = Screen()
    if args.json:
        print_json({"time": time.time(), "jobs": [_as_json(use) for use in uses]})
    elif uses:
        screen.show(table(HEADERS, (row for use in uses for row in _rows(use, screen))))
        for note in _notes(uses):
            screen.say(f"shardguard: {note}", "yellow")
    else:
        screen.say("You have no running job with shards" + f" on {args.node}" * bool(args.node) + ".")
    return FAILED if any(use.problems for use in uses) else OK
