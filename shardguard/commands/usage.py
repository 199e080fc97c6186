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
from ..usage.report import QUESTIONS, SUMS, Report
from ..usage.source import Source
from . import usage_job
from .exits import OK
from .output import Screen, print_json, table

SHOWN_GROUPS = 10


def _show(report: Report) -> None:
    screen = Screen()
    screen.say(rows.heading(report))
    for question in QUESTIONS:
        screen.say()
        screen.say(question.title, "bold")
        screen.say(rows.answer(report, question))
        ranked, body = report.ranked(question), []
        for name in ranked[:SHOWN_GROUPS]:
            found, among, hours = rows.tally(report.groups[name], question)
            (largest,) = report.largest(question, name)
            body.append([name or "-", f"{found}/{among}", hours, largest.job.id, *rows.cells(largest)])
        if body:
            screen.show(table((report.by.upper(), ">JOBS", ">GPU-H", "LARGEST", *rows.RUN_HEADERS), body))
        if len(ranked) > SHOWN_GROUPS:
            screen.say(f"and {len(ranked) - SHOWN_GROUPS:,} more, which --csv lists")
    screen.say()


def _report(args: argparse.Namespace, source: Source) -> list[str]:
    """Prints it, and returns the notes on it."""
    by_job = args.by == "job"
    report = Report("user" if by_job else args.by, args.since, max(int(time.time()), args.since + 1))
    runs = source.ended(report.start, report.end)
    if by_job:
        rows.write_csv(sys.stdout, rows.RUN, (rows.of_run(report.add(run)) for run in runs))
    else:
        for run in runs:
            report.add(run)
    notes = [*source.notes(), *report.notes(source.name)]
    groups = [rows.of_group(*pair) for pair in sorted(report.groups.items())]
    if args.html:
        args.html.write_text(page.render(report, notes), encoding="utf-8")
    if args.json:
        answer = {
            "source": source.name,
            "start": report.start,
            "end": report.end,
            "by": report.by,
            "total": rows.of_group("", report.total),
            "groups": groups,
            "largest": {one.key: list(map(rows.of_run, report.largest(one))) for one in QUESTIONS},
            "no_advice": report.doubts,
            "notes": notes,
        }
        print_json(answer)
    elif not args.csv:
        _show(report)
    elif not by_job:
        rows.write_csv(sys.stdout, ["name", *SUMS], groups)
    return notes


def run(args: argparse.Namespace) -> int:
    if args.job and args.html:
        args.refuse("--html is for the report on all jobs; leave out the job's id")
    if args.by == "job" and not args.csv and not args.job:
        args.refuse("--by job needs --csv")
    path = args.html
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise SetupError(f"cannot write {path}; name a file in a folder that exists and is writable")
    source = Source(Site(args.plugstack, args.timeout), args.prometheus, args.shards)
    for note in usage_job.answer(args, source) if args.job else _report(args, source):
        if args.csv:
            print(f"shardguard: {plain(note)}", file=sys.stderr)
        elif not args.json:
            print(plain(note))
    return OK
