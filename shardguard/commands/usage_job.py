"""`shardguard usage JOBID`."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import Counter
from typing import NamedTuple

from ..errors import SlurmError
from ..sizing import advice
from ..text import plain
from ..usage import rows
from ..usage.run import DOUBTS, Run
from ..usage.source import Source
from .output import Screen, print_json, table

SHOWN_TASKS = 10
REMARKS = {advice.OVER: "over its budget", advice.CLOSE: "close to its cap"}


class Array(NamedTuple):
    """Of each task's last run."""

    tasks: int
    no_reading: int
    median_bytes: int | None
    largest_bytes: int | None
    largest_task: str | None
    close: list[str]  # the tasks that came close to their cap, or passed it
    would_do: list[str]  # one request for each kind of GPU; none if a task may need more
    advised_tasks: int


def _array(runs: list[Run]) -> Array:
    read = [run for run in runs if run.peak]
    largest = max(read, key=lambda run: run.peak or 0, default=None)
    median = int(statistics.median(run.peak or 0 for run in read)) if read else None
    close = [run.job.id for run in sorted(read, key=lambda run: -(run.peak or 0)) if run.verdict in REMARKS]
    advised = sorted((run for run in runs if run.would_do), key=lambda run: run.would_do or 0)
    by_kind = {run.kind.type: run.request or "" for run in advised if run.kind}
    # A task without advice of its own may need more than all the others.
    most = max((run.peak or 0 for run in advised), default=0)
    unsafe = any(not run.would_do and ((run.peak or 0) > most or run.verdict in REMARKS) for run in read)
    peak, task = (largest.peak, largest.job.id) if largest else (None, None)
    would_do = [] if unsafe else sorted(set(by_kind.values()))
    return Array(len(runs), len(runs) - len(read), median, peak, task, close, would_do, len(advised))


def _listed(values: list[str]) -> str:
    more = len(values) - SHOWN_TASKS
    return ", ".join(values[:SHOWN_TASKS]) + f" and {more:,} more" * (more > 0)


def _array_lines(runs: list[Run], array: Array) -> list[tuple[str, str]]:
    doubts = Counter(run.doubt for run in runs if run.doubt)
    would_do = f"{' or '.join(array.would_do)}, for {array.advised_tasks:,} of {array.tasks:,} tasks"
    return [
        ("tasks", f"{array.tasks:,}, of which {array.no_reading:,} had no reading"),
        ("had", _listed(sorted({rows.had(run) for run in runs}))),
        ("budget", _listed(sorted({rows.size(run.budget) for run in runs}))),
        ("median peak", rows.size(array.median_bytes)),
        (
            "largest peak",
            rows.size(array.largest_bytes) + f", in {array.largest_task}" * bool(array.largest_task),
        ),
        ("close to the cap", _listed(array.close) or "none"),
        ("would do", would_do if array.would_do else "cannot be said for the whole array"),
        *(
            ("no advice", f"{rows.counted(count, 'task')}: {DOUBTS[key]}")
            for key, count in doubts.most_common()
        ),
    ]


def _run_lines(run: Run) -> list[tuple[str, str]]:
    peak, seconds = rows.size(run.peak), run.job.seconds
    if run.peak and run.budget:
        peak += f", {run.peak * 100 // run.budget}% of the budget"
    if run.verdict in REMARKS and run.shards:
        within = run.verdict == advice.OVER and (run.peak or 0) <= (run.budget or 0)
        peak += f": {'a task or step was over its part' if within else REMARKS[run.verdict]}"
    elapsed = f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    state = f", {run.job.state.lower()}" * bool(run.job.state)
    return [
        ("ran", f"{elapsed} on {run.job.node_list} from {rows.date(run.job.start)}{state}"),
        ("had", rows.had(run)),
        ("budget", rows.size(run.budget)),
        ("peak", peak),
        ("would do", run.request) if run.request else ("no advice", DOUBTS[run.doubt]),
    ]


def show(args: argparse.Namespace, runs: list[Run], source: Source) -> None:
    if not runs:
        raise SlurmError(
            f"you can see no record of job {args.job} on a GPU; `sacct -j {args.job}` shows its state"
        )
    tasks = list({run.job.id: run for run in sorted(runs, key=lambda run: run.job.start)}.values())
    array = _array(tasks) if len(tasks) > 1 and "_" in tasks[0].job.id else None
    notes = source.notes()
    if args.json:
        summary = array._asdict() if array else None
        listed = list(map(rows.of_run, runs))
        print_json({"job": args.job, "source": source.name, "runs": listed, "array": summary, "notes": notes})
        return
    if args.csv:
        rows.write_csv(sys.stdout, rows.RUN_KEYS, map(rows.of_run, runs))
        print(*(f"shardguard: {plain(note)}" for note in notes), sep="\n", file=sys.stderr)
        return
    screen = Screen()
    blocks = [(f"Array {args.job}", tasks[0], _array_lines(tasks, array))] if array else []
    for run in [] if array else runs:
        blocks.append((f"Job {run.job.id}", run, _run_lines(run)))
    for title, run, lines in blocks:
        screen.say(f"{title} ({run.job.name}) of {run.job.user}", "bold")
        screen.show(table(("", ""), ((f"  {label}", value) for label, value in lines)))
        screen.say()
    for note in notes:
        screen.say(note)
