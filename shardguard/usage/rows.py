"""Runs and groups as the rows of JSON, CSV and tables."""

from __future__ import annotations

import csv
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TextIO, TypeVar

from ..sizes import describe
from ..text import plain
from .report import BREAKS, FITS, QUESTIONS, Group, Question, Report
from .run import Run

T = TypeVar("T")
Columns = Mapping[str, Callable[[T], object]]  # by their keys in JSON and CSV


def _columns(question: Question) -> Columns[Group]:
    return {
        f"{question.key}_jobs": lambda group: group.tallies[question].jobs,
        f"{question.key}_gpu_hours": lambda group: round(group.tallies[question].gpu_hours, 6),
    }


RUN: Columns[Run] = {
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
GROUP: Columns[Group] = {
    "name": lambda group: group.name,
    "jobs": lambda group: group.jobs,
    "no_reading": lambda group: group.unread,
    "gpu_hours": lambda group: round(group.gpu_hours, 6),
    "shard_jobs": lambda group: group.tallies[BREAKS].among,
    "whole_gpu_jobs": lambda group: group.tallies[FITS].among,
    **{key: value for question in QUESTIONS for key, value in _columns(question).items()},
}
RUN_HEADERS = ("HAD", ">PEAK", ">BUDGET", "WOULD DO")
FORMULA_MARKS = ("=", "+", "-", "@")


def as_json(columns: Columns[T], items: Iterable[T]) -> list[dict[str, object]]:
    return [{key: value(item) for key, value in columns.items()} for item in items]


def _cell(value: object) -> object:
    """A spreadsheet takes text for a formula by its first character, even in quotes."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_MARKS) else text


def write_csv(file: TextIO, columns: Columns[T], items: Iterable[T]) -> None:
    """All text is quoted, for spreadsheets that also split at semicolons."""
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(value(item)) for value in columns.values()] for item in items)


def size(count: int | None) -> str:
    return describe(count) if count else "?" if count is None else "0"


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
    jobs, held = counted(report.total.jobs, "GPU job"), hours(report.total.gpu_hours)
    return f"{jobs} ended from {date(report.start)} to {date(report.end)}, after {held} GPU-hours."


def answer(report: Report, question: Question) -> str:
    tally = report.total.tallies[question]
    counts = f"{tally.jobs:,} of {tally.among:,} {question.among} {question.found}"
    return f"{counts}; {hours(tally.gpu_hours)} GPU-hours {question.hours}."
