"""`shardguard status`."""

from __future__ import annotations

import argparse
import contextlib
import time
from collections.abc import Iterator

from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..monitor.poll import Poller, Snapshot
from ..monitor.usage import ENFORCED, GpuUse, Use, total
from ..slurm.site import Site
from .exits import FAILED, OK
from .output import Screen, mib, print_json, table, text

BAR = 10
BESIDE_NAME = 72  # the columns of a usual row, less its name
HEADERS = ("GPU", "JOB", "USER", "NAME", ">SHARDS", ">USED", ">BUDGET", "", "")


def as_json(snapshot: Snapshot) -> dict[str, object]:
    def job(use: Use) -> dict[str, object]:
        facts = {key: getattr(use.job, key) for key in ("id", "user", "uid", "name", "account", "partition")}
        sizes = {"shards": use.shards, "used_bytes": use.used, "budget_bytes": use.budget}
        return {**facts, **sizes, "over": use.over, "policy": use.policy, "pids": sorted(use.pids)}

    gpus = [
        {
            "index": gpu.index,
            "uuid": gpu.uuid or None,
            "type": gpu.type,
            "shards": gpu.shards,
            "memory_bytes": gpu.memory,
            "used_bytes": gpu.used,
            "problem": gpu.problem or None,
            "jobs": [job(use) for _, use in sorted(gpu.jobs.items())],
            "unattributed": [{"pid": pid, "used_bytes": used} for pid, used in sorted(gpu.strays.items())],
        }
        for gpu in snapshot.gpus
    ]
    return {"node": snapshot.node, "time": snapshot.time, "gpus": gpus, "problems": snapshot.problems}


def glance(site: Site, node: str, tolerance: int) -> dict[str, object]:
    """This node's report, by root's records of the jobs."""
    return as_json(Poller(site, node, tolerance).poll(renew=False))


def bar(used: int | None, whole: int | None, over: bool | None, screen: Screen) -> Text:
    if used is None or not whole:
        return Text()
    full, empty = "█░" if screen.encoding.startswith("utf") else "#."
    filled = min(-(-used * BAR // whole), BAR)
    return Text(f"{full * filled}{empty * (BAR - filled)} {used * 100 // whole:3}%", "red" if over else "")


def remark(over: bool | None, budget: int | None, policy: str) -> Text:
    words = ["OVER"] * bool(over) + ["not its GPU"] * (budget == 0)
    words += [policy.replace("_", " ")] * (policy != ENFORCED)
    return text(", ".join(words), "bold red" if over else "")


def shorten(name: str, screen: Screen) -> str:
    longest = min(max(screen.width - BESIDE_NAME, 8), 40)
    return name if len(name) <= longest else name[: longest - 3] + "..."


def _rows(gpu: GpuUse, screen: Screen) -> Iterator[list[object]]:
    shards = f"{sum(use.shards for use in gpu.jobs.values())}/{gpu.shards}" if gpu.shards else "-"
    name = text(f"{gpu.index} {gpu.type}" if gpu.index is not None else gpu.uuid[:12] or gpu.name, "bold")
    filled = bar(gpu.used, gpu.memory, False, screen)
    yield [name, "all", "", "", shards, mib(gpu.used), mib(gpu.memory), filled, gpu.problem]
    for id, use in sorted(gpu.jobs.items()):
        job = [id, use.job.user, shorten(use.job.name, screen), use.shards or "-"]
        judged = bar(use.used, use.budget, use.over, screen), remark(use.over, use.budget, use.policy)
        budget = "-" if use.policy == "no_shards" else mib(use.budget)
        yield ["", *job, mib(use.used), budget, *judged]
    if gpu.strays:
        pids = " ".join(map(str, sorted(gpu.strays)[:5])) + " ..." * (len(gpu.strays) > 5)
        yield ["", "none", "", "", "-", mib(total(list(gpu.strays.values()))), "-", "", f"pid {pids}"]


def _view(snapshot: Snapshot, screen: Screen) -> tuple[Table, list[str]]:
    rows = table(HEADERS, (row for gpu in snapshot.gpus for row in _rows(gpu, screen)))
    notes = [*dict.fromkeys(snapshot.problems.values()), *snapshot.notes]
    return rows, notes if snapshot.gpus or notes else [f"{snapshot.node} has no GPUs"]


def show(snapshot: Snapshot, screen: Screen) -> None:
    rows, notes = _view(snapshot, screen)
    screen.show(rows)
    for note in notes:
        screen.say(f"shardguard: {note}", "yellow")


def _follow(poller: Poller, args: argparse.Namespace, screen: Screen) -> None:
    live = (
        Live(console=screen, auto_refresh=False, screen=True)
        if screen.is_terminal and not args.json
        else None
    )
    with live or contextlib.nullcontext():
        while True:
            snapshot = poller.poll()
            title = f"{snapshot.node} at {time.strftime('%H:%M:%S', time.localtime(snapshot.time))}"
            if args.json:
                print_json(as_json(snapshot), one_line=True)
            elif live:
                rows, notes = _view(snapshot, screen)
                live.update(Group(text(title), rows, *(text(note, "yellow") for note in notes)), refresh=True)
            else:
                screen.say(title)
                show(snapshot, screen)
                print(flush=True)
            time.sleep(args.watch)


def run(args: argparse.Namespace) -> int:
    if args.job or args.me:
        from . import status_jobs  # which builds on this module

        return status_jobs.run(args)
    screen = Screen()
    keep_jobs = 5 * (args.watch or 0)
    poller = Poller(Site(args.plugstack, args.timeout), args.node, args.tolerance, keep_jobs)
    if args.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(poller, args, screen)
        return OK
    snapshot = poller.poll()
    if args.json:
        print_json(as_json(snapshot))
    else:
        show(snapshot, screen)
    return FAILED if snapshot.problems else OK
