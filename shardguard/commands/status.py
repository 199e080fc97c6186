"""`shardguard status`: of this node, or with JOBID or `--me` of jobs wherever they run."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import time
from collections.abc import Iterable, Iterator

from rich.console import Group
from rich.live import Live
from rich.text import Text

from ..errors import ShareError, SlurmError
from ..monitor import job_use
from ..monitor.job_use import JobUse, Report
from ..monitor.poll import Poller, Snapshot
from ..monitor.usage import ENFORCED, GpuUse, total
from ..slurm import hostlist, listing
from ..slurm.site import Site
from ..text import listed
from .exits import FAILED, OK
from .output import Screen, mib, print_json, table, text

BAR = 10
BESIDE_NAME = 72  # the columns of a usual row, less its name
USE_HEADERS = (">SHARDS", ">USED", ">BUDGET", "", "")
MOST_NAMED = 5  # processes in a row, or jobs in a note


def _bar(used: int | None, whole: int | None, screen: Screen, style: str = "") -> Text:
    if used is None or not whole:
        return Text()
    full, empty = "█░" if screen.encoding.startswith("utf") else "#."
    filled = min(-(-used * BAR // whole), BAR)
    return Text(f"{full * filled}{empty * (BAR - filled)} {used * 100 // whole:3}%", style)


def _use_cells(use: Report, gpu_shards: int, screen: Screen) -> list[object]:
    """The end of a job's row: its use, its budget, a bar and remarks."""
    used, budget, over, policy = use["used_bytes"], use["budget_bytes"], use["over"], use["policy"]
    remarks = {"OVER": over, "not its GPU": budget == 0, policy.replace("_", " "): policy != ENFORCED}
    if use["busy_fraction"] is not None:
        share = f" (share {100 * use['shards'] / gpu_shards:.3g}%)" if use["shards"] and gpu_shards else ""
        remarks[f"time {use['busy_fraction']:.0%}{share}"] = True
    remark = text(", ".join(word for word in remarks if remarks[word]), "bold red" if over else "")
    bar = _bar(used, budget, screen, "red" if over else "")
    return [mib(used), "-" if policy == "no_shards" else mib(budget), bar, remark]


def _shorten(name: str, screen: Screen) -> str:
    longest = min(max(screen.width - BESIDE_NAME, 8), 40)
    return name if len(name) <= longest else name[: longest - 3] + "..."


def _view(headers: Iterable[str], rows: Iterable[list[object]], notes: Iterable[str]) -> Group:
    lines = [text(f"shardguard: {note}", "yellow") for note in notes]
    return Group(table([*headers, *USE_HEADERS], rows), *lines)


def _gpu_rows(gpu: GpuUse, screen: Screen) -> Iterator[list[object]]:
    shards = f"{sum(use.shards for use in gpu.jobs.values())}/{gpu.shards}" if gpu.shards else "-"
    name = text(f"{gpu.index} {gpu.type}" if gpu.index is not None else gpu.uuid[:12] or gpu.name, "bold")
    bar = _bar(gpu.used, gpu.memory, screen)
    yield [name, "all", "", "", shards, mib(gpu.used), mib(gpu.memory), bar, gpu.problem]
    for id, use in sorted(gpu.jobs.items()):
        job = [id, use.job.user, _shorten(use.job.name, screen), use.shards or "-"]
        yield ["", *job, *_use_cells(use.as_json(), gpu.shards, screen)]
    if gpu.strays:
        pids = listed([str(pid) for pid in sorted(gpu.strays)], MOST_NAMED)
        yield ["", "none", "", "", "-", mib(total(gpu.strays.values())), "-", "", f"pid {pids}"]


def node_view(snapshot: Snapshot, screen: Screen) -> Group:
    rows = [row for gpu in snapshot.gpus for row in _gpu_rows(gpu, screen)]
    notes = [*dict.fromkeys(snapshot.problems.values()), *snapshot.notes]
    if not rows and not notes:
        notes = [f"{snapshot.node} has no GPUs"]
    return _view(("GPU", "JOB", "USER", "NAME"), rows, notes)


def _jobs_view(uses: list[JobUse], screen: Screen) -> Group:
    """With one note for each cause, however many jobs it concerns."""
    rows: list[list[object]] = []
    places: dict[str, list[str]] = {}
    for use in uses:
        for node in use.nodes:
            start = [use.job.label, _shorten(use.name or "", screen), node]
            if problem := use.problems.get(node):
                places.setdefault(problem, []).append(f"job {use.job.label} on {node}")
            if not use.gpus.get(node):
                rows.append([*start, "", "", *(["?"] if problem else ["-", "", "", "no process on a GPU"])])
            for gpu in use.gpus.get(node, ()):
                name = (gpu["uuid"] or "")[:12] if gpu["index"] is None else f"{gpu['index']} {gpu['type']}"
                shards = f"{gpu['shards']}/{gpu['shards_per_gpu']}" if gpu["shards"] else "-"
                rows.append([*start, name, shards, *_use_cells(gpu, gpu["shards_per_gpu"], screen)])
    notes = [f"{listed(named, MOST_NAMED)}: {problem}" for problem, named in places.items()]
    return _view(("JOB", "NAME", "NODE", "GPU"), rows, notes)


def _chosen(args: argparse.Namespace) -> list[JobUse]:
    """`--me` starts no step in a job without shards."""
    if args.me:
        jobs, wanted = listing.running_of(args.timeout, os.getuid()), "shard"
    else:
        jobs, wanted = listing.running(args.timeout, args.job), "shard|gpu"
    jobs = [job for job in jobs if re.search(rf"gres[:/]({wanted})\b", job.asked)]
    if args.job and not jobs:
        raise ShareError(f"job {args.job} asked for no GPU and no shards")
    uses = [JobUse(job, hostlist.expand(job.hosts)) for job in jobs]
    if args.node:
        uses = [JobUse(use.job, [args.node]) for use in uses if args.node in use.nodes]
        if args.job and not uses:
            raise SlurmError(f"job {args.job} does not run on {args.node}, but on {jobs[0].hosts}")
    return sorted(uses, key=lambda use: [*map(int, re.findall(r"\d+", use.job.label))])


def _show_jobs(site: Site, args: argparse.Namespace, screen: Screen) -> int:
    uses = _chosen(args)
    job_use.read(site, uses, args.tolerance)
    if args.json:
        print_json({"time": time.time(), "jobs": [use.as_json() for use in uses]})
    elif uses:
        screen.show(_jobs_view(uses, screen))
    else:
        screen.say(f"You have no running job with shards on {args.node or 'any node'}.")
    return FAILED if any(use.problems for use in uses) else OK


def _follow(poller: Poller, args: argparse.Namespace, screen: Screen) -> None:
    redraws = screen.is_terminal and not args.json
    live = Live(console=screen, auto_refresh=False, screen=True)
    with live if redraws else contextlib.nullcontext():
        while True:
            snapshot = poller.poll()
            title = text(f"{snapshot.node} at {time.strftime('%H:%M:%S', time.localtime(snapshot.time))}")
            if args.json:
                print_json(snapshot.as_json(), one_line=True)
            elif redraws:
                live.update(Group(title, node_view(snapshot, screen)), refresh=True)
            else:
                screen.show(Group(title, node_view(snapshot, screen)))
                print(flush=True)
            time.sleep(args.watch)


def run(args: argparse.Namespace) -> int:
    site, screen = Site(args.plugstack, args.timeout), Screen()
    if args.job or args.me:
        return _show_jobs(site, args, screen)
    poller = Poller(site, args.node, args.tolerance, keep_jobs=5 * (args.watch or 0))
    if args.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(poller, args, screen)
        return OK
    snapshot = poller.poll()
    if args.json:
        print_json(snapshot.as_json())
    else:
        screen.show(node_view(snapshot, screen))
    return FAILED if snapshot.problems else OK
