"""`shardguard usage JOBID`."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import Counter
from typing import Any

from ..errors import SlurmError
from ..sizing import advice
from ..text import listed
from ..usage import rows
from ..usage.run import DOUBTS, Run
from ..usage.source import Source
from .output import Screen, print_json, table

SHOWN_TASKS = 10
REMARKS = {advice.OVER: "over its budget", advice.CLOSE: "close to its cap"}


def array_summary(runs: list[Run]) -> dict[str, Any]:
    """Of each task's last run."""
    peaks = {run.job.id: run.peak for run in runs if run.peak}
    read = sorted((run for run in runs if run.peak), key=lambda run: -peaks[run.job.id])
    advised = sorted((run for run in read if run.would_do), key=lambda run: run.would_do or 0)
    by_kind = {run.kind.type: f"--gres={run.gres}" for run in advised if run.kind}
    # A task without advice of its own may need more than all the others.
    most = max((peaks[run.job.id] for run in advised), default=0)
    unsafe = any(not run.would_do and (peaks[run.job.id] > most or run.verdict in REMARKS) for run in read)
    unsafe |= any(run.refused or run.doubt == "earlier_run" for run in runs)
    return {
        "tasks": len(runs),
        "no_reading": sum(run.peak is None for run in runs),
        "median_bytes": int(statistics.median(peaks.values())) if read else None,
        "largest_bytes": read[0].peak if read else None,
        "largest_task": read[0].job.id if read else None,
        "close": [run.job.id for run in read if run.verdict in REMARKS],
        "would_do": [] if unsafe else sorted(set(by_kind.values())),
        "advised_tasks": len(advised),
    }


def _neediest(runs: list[Run]) -> Run | None:
    """Of those that ran into their cap."""
    return max((run for run in runs if run.refused), key=lambda run: run.needed or 0, default=None)


def _array_lines(runs: list[Run], array: dict[str, Any]) -> list[tuple[str, str]]:
    doubts = Counter(run.doubt for run in runs if run.doubt).most_common()
    would_do = f"{' or '.join(array['would_do'])}, for {array['advised_tasks']:,} of {len(runs):,} tasks"
    largest, neediest = array["largest_task"], _neediest(runs)
    refused = listed([run.job.id for run in runs if run.refused], SHOWN_TASKS)
    return [
        ("tasks", f"{len(runs):,}, of which {array['no_reading']:,} had no reading"),
        ("had", listed(sorted({rows.had(run) for run in runs}), SHOWN_TASKS)),
        ("budget", listed(sorted({rows.size(run.budget) for run in runs}), SHOWN_TASKS)),
        ("median peak", rows.size(array["median_bytes"])),
        ("largest peak", f"{rows.size(array['largest_bytes'])}, in {largest}" if largest else "?"),
        ("close to the cap", listed(array["close"], SHOWN_TASKS) or "none"),
        *(_advice_lines(neediest, refused) if neediest else ()),
        ("would do", would_do if array["would_do"] else "cannot be said for the whole array"),
        *(("no advice", f"{rows.counted(count, 'task')}: {DOUBTS[key]}") for key, count in doubts),
    ]


def _run_lines(run: Run) -> list[tuple[str, str]]:
    peak, seconds = rows.size(run.peak), run.job.seconds
    if run.peak and run.budget:
        peak += f", {run.peak * 100 // run.budget}% of the budget"
    if run.verdict in REMARKS and run.shards:
        within = run.verdict == advice.OVER and (run.peak or 0) <= (run.budget or 0)
        peak += f": {'a task or step was over its part' if within else REMARKS[run.verdict]}"
    elapsed = f"{seconds // 3600}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"
    state = f", {run.job.state.lower()}" if run.job.state else ""
    return [
        ("ran", f"{elapsed} on {run.job.node_list} from {rows.date(run.job.start)}{state}"),
        ("had", rows.had(run)),
        ("budget", rows.size(run.budget)),
        ("peak", peak),
        *_advice_lines(run, "it"),
    ]


def _advice_lines(run: Run, who: str) -> list[tuple[str, str]]:
    if run.gres:
        return [("would do", f"--gres={run.gres}{', for all of its runs' if run.job.earlier else ''}")]
    needed = f", and needed a budget of at least {rows.size(run.needed)}" if run.needed else ""
    why = ("refused", f"{who} ran into its cap{needed}") if run.refused else ("no advice", DOUBTS[run.doubt])
    return [why, ("ask for", rows.request(run))]


def _show(title: str, run: Run, lines: list[tuple[str, str]]) -> None:
    screen = Screen()
    screen.say(f"{title} ({run.job.name}) of {run.job.user}", "bold")
    screen.show(table(("", ""), ((f"  {label}", value) for label, value in lines if value)))
    screen.say()


def answer(args: argparse.Namespace, source: Source) -> list[str]:
    """Prints it, and returns the notes on it."""
    job, runs = args.job, list(source.of_job(args.job, args.since))
    notes = [] if all(run.job.accounts for run in runs) else source.notes()
    if not runs:
        raise SlurmError(f"you can see no record of job {job} on a GPU; `sacct -j {job}` shows its state")
    tasks = list({run.job.id: run for run in sorted(runs, key=lambda run: run.job.start)}.values())
    array = array_summary(tasks) if len(tasks) > 1 and "_" in tasks[0].job.id else None
    if args.json:
        each, neediest = list(map(rows.of_run, runs)), _neediest(tasks)
        is_known = neediest or all(run.refused is not None or not run.shards for run in tasks)
        retry = {
            "ran_into_cap": bool(neediest) if is_known else None,
            "at_least_gres": neediest and neediest.request(neediest.at_least),
        }
        print_json({"job": job, "source": source.name, **retry, "runs": each, "array": array, "notes": notes})
    elif args.csv:
        rows.write_csv(sys.stdout, rows.RUN, map(rows.of_run, runs))
    elif array:
        _show(f"Array {job}", tasks[0], _array_lines(tasks, array))
    else:
        for run in runs:
            _show(f"Job {run.job.id}", run, _run_lines(run))
    return notes
