"""What can become of an everyday job, and how each outcome is told from the job's run and its control's."""

import re
from collections.abc import Callable
from typing import NamedTuple

RESERVE = 900  # MiB of the budget that CUDA's total leaves out


class Run(NamedTuple):
    status: int
    output: str
    peak: int  # the most MiB that it held, contexts included

    def results(self, word):
        return re.findall(rf"^{word}: (.*)", self.output, re.MULTILINE)


class Card(NamedTuple):
    budget: int  # MiB, of one shard


def finished(row, run):
    assert run.status == 0, f"it ended with status {run.status}"
    assert len(run.results("done")) == row.processes, "not every process got what it asked for"


def within(card, job):
    assert job.peak <= card.budget, f"it held {job.peak} MiB of a budget of {card.budget}"


def _beyond(card, control):
    assert not control or control.peak > card.budget, f"{control.peak} MiB is not more than the budget"


def _held(row, card, job, control):
    _beyond(card, control)
    within(card, job)
    assert "out of memory" in job.output and len(job.results("done")) < row.processes, "nothing was refused"
    reported = len(job.results("done") + job.results("out of memory"))
    if reported:  # by take.py, which goes on until it is refused
        assert reported == row.processes, "a process ended with another error"
        assert job.peak > card.budget * 2 / 3, f"it was stopped at only {job.peak} MiB"


def _fits(row, card, job, control):
    finished(row, job)
    within(card, job)
    assert "refused" not in job.output


def _sizes_itself(row, card, job, control):
    finished(row, job)
    _beyond(card, control)
    within(card, job)
    assert job.peak > card.budget / 2, f"it used only {job.peak} MiB"


class Outcome(NamedTuple):
    name: str
    judge: Callable[..., None]


HELD = Outcome("held", _held)
FITS = Outcome("runs", _fits)
SIZES_ITSELF = Outcome("adapts", _sizes_itself)


def check(row, card, job, control=None):
    """`control` is the same script in a job that opted out. A real card has no room for every control."""
    for name, run in [("job", job), *[("control", control)] * bool(control)]:
        print(f"==== {name}: status {run.status}, peak {run.peak} MiB\n{run.output[-5000:]}")
    if control:
        finished(row, control)
    row.outcome.judge(row, card, job, control)
    assert "cannot be preloaded" not in job.output
    if row.shows:
        pattern = row.shows.replace("{budget}", str(card.budget)).replace(
            "{visible}", str(card.budget - RESERVE)
        )
        assert re.search(pattern, job.output) and not (control and re.search(pattern, control.output)), (
            pattern
        )
