"""Runs and groups as the rows of JSON, CSV and tables."""

from __future__ import annotations

import csv
import time
from collections.abc import Iterable, Sequence
from typing import TextIO

from ..sizes import describe
from ..text import plain
from .report import QUESTIONS, Group, Question, Report
from .run import DOUBTS, Run

RUN_KEYS = (
    *(
        "job",
        "user",
        "account",
        "partition",
        "name",
        "state",
        "start",
        "end",
        "nodes",
        "type",
        "gpus_per_node",
    ),
    *("shards", "peak_bytes", "budget_bytes", "verdict", "would_do_shards", "would_do_gres", "no_advice"),
    *("gpu_hours", "spare_gpu_hours"),
)
GROUP_KEYS = (
    *("name", "jobs", "no_reading", "gpu_hours", "shard_jobs", "whole_gpu_jobs"),
    *(f"{question.key}_{what}" for question in QUESTIONS for what in ("jobs", "gpu_hours")),
)
RUN_HEADERS = ("HAD", ">PEAK", ">BUDGET", "WOULD DO")
FORMULA_MARKS = ("=", "+", "-", "@")


def of_run(run: Run) -> dict[str, object]:
    job = run.job
    values = (
        *(
            job.id,
            job.user,
            job.account,
            job.partition,
            job.name,
            job.state or None,
            job.start,
            job.end or None,
        ),
        *(job.node_count, run.kind.type if run.kind else None, run.gpus, run.shards, run.peak, run.budget),
        *(run.verdict, run.would_do, run.gres, run.doubt or None),
        *(round(run.gpu_hours, 6), round(run.spare_gpu_hours, 6)),
    )
    return dict(zip(RUN_KEYS, values))


def of_group(group: Group) -> dict[str, object]:
    tallies = list(group.tallies.values())
    values = [
        group.name,
        group.jobs,
        group.unread,
        round(group.gpu_hours, 6),
        tallies[0].among,
        tallies[-1].among,
    ]
    values += [figure for tally in tallies for figure in (tally.jobs, round(tally.gpu_hours, 6))]
    return dict(zip(GROUP_KEYS, values))


def _cell(value: object) -> object:
    """A spreadsheet takes text for a formula by its first character, even in quotes."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_MARKS) else text


def write_csv(file: TextIO, keys: Sequence[str], rows: Iterable[dict[str, object]]) -> None:
    """All text is quoted, for spreadsheets that also split at semicolons."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_cell(row[key]) for key in keys] for row in rows)


def size(count: int | None) -> str:
    return describe(count) if count else "?"


def hours(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 or not count else f"{count:.1f}" if count >= 1 else f"{count:.2g}"


def date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def had(run: Run) -> str:
    """'3/8 a100', or '2 whole t4 on 4 nodes'."""
    kind, nodes = run.kind, run.job.node_count
    if run.shards:
        part = f"{run.shards}/{kind.shards} {kind.type or 'shards'}" if kind else counted(run.shards, "shard")
        part = f"{run.gpus} x {part}" if run.gpus > 1 else part
    else:
        part = f"{run.gpus} whole {kind.type if kind and kind.type else 'GPU'}"
    return part + f" on {nodes} nodes" * (nodes > 1)


def cells(run: Run, why: bool = False) -> list[str]:
    """Under RUN_HEADERS."""
    return [
        had(run),
        size(run.peak),
        size(run.budget),
        run.request or (f"? {DOUBTS[run.doubt]}" if why else "?"),
    ]


def heading(report: Report) -> str:
    jobs, held = counted(report.total.jobs, "GPU job"), hours(report.total.gpu_hours)
    return f"{jobs} ended from {date(report.start)} to {date(report.end)}, after {held} GPU-hours."


def answer(report: Report, question: Question) -> str:
    tally = report.total.tallies[question]
    counts = f"{tally.jobs:,} of {tally.among:,} {question.among} {question.found}"
    return f"{counts}; {hours(tally.gpu_hours)} GPU-hours {question.hours}."
