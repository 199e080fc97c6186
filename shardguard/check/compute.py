"""The check of `compute=share` in `check --job`: whether a card divides its time as the time slices say."""

from __future__ import annotations

import time

from ..plan import MIB
from .findings import FINE, WARNING
from .job import Failed, NotChecked, ProbeJob, Worker

SLICES = [1024, 3072]  # microseconds
KERNELS, ROUNDS = 200, 500_000  # a kernel takes a few milliseconds on any card
FEWEST_KERNELS, LONGEST_RACE = 60, 10  # that give a ratio; seconds
UNCHANGED = "so jobs run as without compute=share"


def race(workers: list[Worker]) -> list[int]:
    """The kernels that each finishes while all have some queued. So neither CPUs nor neighbours matter."""
    for worker in workers:
        worker.ask("launch", KERNELS, ROUNDS)
    deadline = time.monotonic() + LONGEST_RACE
    first = last = [worker.ask("unfinished") for worker in workers]
    while all(left := [worker.ask("unfinished") for worker in workers]) and time.monotonic() < deadline:
        last = left
        time.sleep(0.02)
    return [before - after for before, after in zip(first, last)]


def judge(workers: list[Worker]) -> tuple[str, str]:
    have_run = [worker.ask("try_kernel") for worker in workers]
    taken = [worker.ask("time_slice") for worker in workers]
    slices = f"time slices of {SLICES[0]} and {SLICES[1]} microseconds"
    if not any(taken):
        return WARNING, f"contexts get no time slice of their own here, as under MPS, {UNCHANGED}"
    if taken[0] == taken[1]:
        return WARNING, f"the driver refuses {slices}, {UNCHANGED}"
    if taken != SLICES:
        raise NotChecked(f"the contexts got {taken[0]} and {taken[1]}, instead of {slices}")
    if not all(have_run):
        raise NotChecked(f"the driver takes {slices}, but the GPU runs no kernel, as if it were simulated")
    slow, fast = race(workers)
    if slow + fast < FEWEST_KERNELS:
        raise NotChecked(f"the driver takes {slices}, but too few kernels ran side by side; try an idle GPU")
    said = f"under {slices}, two processes finished {slow} and {fast} kernels"
    if not 2 * slow <= fast <= 4.5 * slow:
        return WARNING, f"this card does not honour time slices, so remove compute=share: {said}"
    return FINE, f"this card honours time slices: {said}"


def examine(job: ProbeJob) -> tuple[str, str]:
    """A finding's level and message. It is never a fault, since no job is harmed."""
    short, long = (job.worker(job.budget, time_slice=2 * length) for length in SLICES)  # two divide each
    try:
        job.require(2, 32 * MIB)
        with short as first, long as second:
            time.sleep(1.1)  # the first looks for new contexts once a second
            return judge([first, second])
    except (NotChecked, Failed) as error:
        return WARNING, f"not checked: {error}"
