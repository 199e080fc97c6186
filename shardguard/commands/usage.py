"""`shardguard usage`: the report on many jobs. usage_job.py has the answer for one."""

from __future__ import annotations

import argparse
import os
import sys
import time

from ..errors import SetupError
from ..slurm.site import Site
from ..text import plain
from ..usage import page, rows
from ..usage.report import QUESTIONS, Report
from ..usage.run import Run
from ..usage.source import Source
from . import usage_job
from .exits import OK
from .output import Screen, print_json, table

SHOWN_GROUPS = 10


class Progress:
    """One line on standard error. A terminal has it rewritten; a log gets another every 10 seconds."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._gap = 0.1 if self._is_live else 10
        self._due = 0 if self._is_live else time.monotonic() + self._gap

    def __call__(self, what: str, done: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._gap
            line = f"shardguard: {what}, {done:.0%} of the period"
            print(
                f"\r{line}\x1b[K" if self._is_live else line, end="\n" * (not self._is_live), file=sys.stderr
            )
            sys.stderr.flush()

    def clear(self) -> None:
        if self._is_live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _as_json(report: Report, source: str, notes: list[str]) -> dict[str, object]:
    return {
        "source": source,
        "start": report.start,
        "end": report.end,
        "by": report.by,
        "total": rows.of_group(report.total),
        "groups": [rows.of_group(group) for _, group in sorted(report.groups.items())],
        "largest": {one.key: list(map(rows.of_run, report.total.tallies[one].largest)) for one in QUESTIONS},
        "no_advice": dict(report.doubts),
        "notes": notes,
    }


def _show(report: Report, notes: list[str]) -> None:
    screen = Screen()
    screen.say(rows.heading(report))
    for question in QUESTIONS:
        screen.say()
        screen.say(question.title, "bold")
        screen.say(rows.answer(report, question))
        ranked, body = report.ranked(question), []
        for group in ranked[:SHOWN_GROUPS]:
            tally = group.tallies[question]
            counts = [f"{tally.jobs:,}/{tally.among:,}", rows.hours(tally.gpu_hours)]
            body.append([group.name or "-", *counts, tally.largest[0].job.id, *rows.cells(tally.largest[0])])
        if body:
            screen.show(table((report.by.upper(), ">JOBS", ">GPU-H", "LARGEST", *rows.RUN_HEADERS), body))
        if len(ranked) > SHOWN_GROUPS:
            screen.say(f"and {len(ranked) - SHOWN_GROUPS:,} more, which --csv lists")
    screen.say()
    for note in notes:
        screen.say(note)


def _report(args: argparse.Namespace, source: Source, progress: Progress) -> None:
    by_job, now = args.by == "job", int(time.time())
    report = Report("user" if by_job else args.by, args.since, max(now, args.since + 1))
    runs = source.ended(report.start, report.end)

    def counted(run: Run) -> dict[str, object]:
        report.add(run)
        return rows.of_run(run)

    if by_job:
        rows.write_csv(sys.stdout, rows.RUN_KEYS, map(counted, runs))
    for run in runs:
        report.add(run)
    progress.clear()
    notes = [*source.notes(), *report.notes(source.name)]
    if args.html:
        args.html.write_text(page.render(report, notes), encoding="utf-8")
    if args.json:
        print_json(_as_json(report, source.name, notes))
    elif args.csv:
        if not by_job:
            groups = (rows.of_group(group) for _, group in sorted(report.groups.items()))
            rows.write_csv(sys.stdout, rows.GROUP_KEYS, groups)
        print(*(f"shardguard: {plain(note)}" for note in notes), sep="\n", file=sys.stderr)
    else:
        _show(report, notes)


def run(args: argparse.Namespace) -> int:
    if args.job and args.html:
        args.refuse("--html is for the report on all jobs; leave out the job's id")
    if args.by == "job" and not args.csv and not args.job:
        args.refuse("--by job needs --csv")
    if args.html and (
        args.html.is_dir() or not os.access(args.html if args.html.exists() else args.html.parent, os.W_OK)
    ):
        raise SetupError(f"cannot write {args.html}; name a file in a folder that exists and is writable")
    progress = Progress()
    source = Source(Site(args.plugstack, args.timeout), args.prometheus, args.shards, progress)
    try:
        if args.job:
            runs = source.of_job(args.job, args.since)
            progress.clear()
            usage_job.show(args, runs, source)
        else:
            _report(args, source, progress)
    except BaseException:
        progress.clear()
        raise
    return OK
