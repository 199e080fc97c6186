"""Runs and groups as the rows of JSON, CSV and tables."""

from __future__ import annotations

import csv
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TextIO

from ..sizes import describe
from ..text import plain
from .report import JOBS, Group, Question, Report
from .run import Run

# By their keys in JSON and CSV.
RUN: dict[str, Callable[[Run], object]] = {
    "job": lambda run: run.job.id,
    "user": lambda run: run.job.user,
    "account": lambda run: run.job.account,
    "partition": lambda run: run.job.partition,
    "name": lambda run: run.job.name,
    "state": lambda run: run.job.state or None,
    "start": lambda run: run.job.start,
    "end": lambda run: run.job.end or None,
    "nodes": lambda run: run.job.node_count,
    "type": lambda run: run.kind.type if run.kind else None,
    "gpus_per_node": lambda run: run.gpus,
    "shards": lambda run: run.shards,
    "peak_bytes": lambda run: run.peak,
    "budget_bytes": lambda run: run.budget,
    "verdict": lambda run: run.verdict,
    "would_do_shards": lambda run: run.would_do,
    "would_do_gres": lambda run: run.gres,
    "no_advice": lambda run: run.doubt or None,
    "gpu_hours": lambda run: round(run.gpu_hours, 6),
    "spare_gpu_hours": lambda run: round(run.spare_gpu_hours, 6),
    "ran_into_cap": lambda run: run.refused,
    "needed_bytes": lambda run: run.needed,
    "at_least_gres": lambda run: run.request(run.at_least),
}
RUN_HEADERS = ("HAD", ">PEAK", ">BUDGET", "WOULD DO")
FORMULA_MARKS = ("=", "+", "-", "@")


def of_run(run: Run) -> dict[str, object]:
    return {key: value(run) for key, value in RUN.items()}


def of_group(name: str, group: Group) -> dict[str, object]:
    return {"name": name, **{key: round(value, 6) for key, value in group.items()}}


def _cell(value: object) -> object:
    """A spreadsheet takes text for a formula by its first character, even in quotes."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_MARKS) else text


def write_csv(file: TextIO, columns: Iterable[str], rows: Iterable[Mapping[str, object]]) -> None:
    """All text is quoted, for spreadsheets that also split at semicolons."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_cell, row.values()) for row in rows)


def size(count: int | None) -> str:
    return describe(count) if count else "?" if count is None else "0"


def hours(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 or not count else f"{count:.1f}" if count >= 1 else f"{count:.2g}"


def date(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def had(run: Run) -> str:
    """'3/8 a100', or '2 whole t4 on 4 nodes'."""
    kind, nodes = run.kind, run.job.node_count
    if run.shards:
        part = f"{run.shards}/{kind.shards} {kind.type or 'shards'}" if kind else counted(run.shards, "shard")
        part = f"{run.gpus} x {part}" if run.gpus > 1 else part
    else:
        part = f"{run.gpus} whole {kind.type if kind and kind.type else 'GPU'}"
    return f"{part} on {nodes} nodes" if nodes > 1 else part


def request(run: Run) -> str:
    """What would do, or else the least that a job needs which was refused or over; "" for any other."""
    if gres := run.gres or run.request(run.at_least):
        return f"{'' if run.gres else 'at least ' if run.refused else 'for its peak, '}--gres={gres}"
    return "a larger GPU" if run.kind and max(run.needed or 0, run.peak or 0) > run.kind.memory > 0 else ""


def cells(run: Run) -> list[str]:
    """Under RUN_HEADERS."""
    return [had(run), size(run.peak), size(run.budget), request(run) or ("-" if run.peak == 0 else "?")]


def heading(report: Report) -> str:
    jobs, held = counted(report.total["jobs"], "GPU job"), hours(report.total["gpu_hours"])
    return f"{jobs} ended from {date(report.start)} to {date(report.end)}, after {held} GPU-hours."


def tally(group: Group, question: Question) -> tuple[str, str, str]:
    """The jobs that answer it, of how many, and their GPU-hours."""
    found, among = group[f"{question.key}_jobs"], group[question.among]
    return f"{found:,}", f"{among:,}", hours(group[f"{question.key}_gpu_hours"])


def answer(report: Report, question: Question) -> str:
    found, among, spent = tally(report.total, question)
    return f"{found} of {among} {JOBS[question.among]} {question.found}; {spent} GPU-hours {question.hours}."
