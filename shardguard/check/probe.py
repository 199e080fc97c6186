"""The checks of `shardguard check --job`. Each gives what it saw, or raises Failed or NotChecked."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

from ..budget import REASONS
from ..errors import ShardguardError
from ..gpus.helper import NoAnswer
from ..plan import MIB, VARIABLE, Plan
from ..sizes import describe, is_count
from ..slurm.decided import Decided
from ..text import quote
from .findings import FAULT, FINE, WARNING, Finding
from .job import Failed, NotChecked, ProbeJob, Worker, counted

MARK = "shardguard-finding "  # a task prolog may print too

PAGE = 2 * MIB
CHANNELS = 10 * MIB  # what the library adds to NVML's figure for a process with a context
BLOCK = 16 * MIB
ROOM = 8 * BLOCK  # what a trial budget has beyond its contexts
SLICES = [1024, 3072]  # microseconds
KERNELS, ROUNDS = 200, 500_000  # a kernel takes a few milliseconds on any card
FEWEST_KERNELS, LONGEST_RACE = 60, 10  # that give a ratio; seconds
UNCHANGED = "so jobs run as without compute=share"


def _compare(program: str, shown: int, expected: int) -> str:
    if abs(shown - expected) > PAGE:
        raise Failed(f"{program} shows a GPU of {shown // MIB} MiB instead of {expected // MIB} MiB")
    return f"{program} shows a GPU of {shown // MIB} MiB"


def total_memory(job: ProbeJob) -> str:
    with contextlib.closing(Worker(os.environ, job.patience)) as worker:
        return _compare("CUDA", worker.ask("total"), job.cuda_total)


def nvidia_smi(job: ProbeJob) -> str:
    query = ["nvidia-smi", "-i", job.uuid, "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, errors="replace", timeout=job.patience())
    except OSError as error:
        raise NotChecked(f"cannot run nvidia-smi: {error.strerror}") from None
    except subprocess.TimeoutExpired as error:
        raise NoAnswer(f"nvidia-smi did not answer within {error.timeout:.0f} s") from None
    if not is_count(answer.stdout.strip()):  # as for unified memory, or a MIG instance
        raise NotChecked(f"nvidia-smi gives no size: {quote((answer.stdout or answer.stderr).strip())}")
    return _compare("nvidia-smi", int(answer.stdout) * MIB, job.budget)


def free_memory(job: ProbeJob, is_cleared: bool = False) -> str:
    job.require(1)
    with job.worker(is_cleared=is_cleared) as worker:
        free, on_card = worker.ask("free_memory"), job.witness.ask("nvml_card", job.uuid)[1]
    if free > job.budget:
        raise Failed(f"CUDA shows {free // MIB} MiB free, which is more than the budget")
    if on_card is not None and on_card <= job.budget:
        raise NotChecked("the card itself has no more free than the budget now")
    where = "in a child that has cleared its environment" if is_cleared else "beside a context"
    return f"CUDA shows {free // MIB} MiB free {where}"


def count(job: ProbeJob) -> str:
    """It also measures a context, for the checks after it."""
    job.require(1, ROOM)
    with job.worker(job.budget) as worker:
        if listed := job.witness.ask("nvml_use", worker.pid):
            job.context = job.context_charge = listed + CHANNELS
        if not (charge := counted()):
            raise Failed("the library counted none of a CUDA context's memory")
        job.context, job.context_charge = max(job.context, charge), charge
        job.require(1, ROOM)
        if not worker.ask("take", ROOM):
            raise NotChecked(f"there is no room for {describe(ROOM)} now")
        charge, listed = counted(), job.witness.ask("nvml_use", worker.pid)
    if not listed:
        raise NotChecked("NVML does not tell this process's memory")
    said = f"the library counts {charge // MIB} MiB for a process, and NVML {listed // MIB} MiB"
    if not -PAGE <= charge - listed <= CHANNELS + PAGE:
        raise Failed(said)
    return said


def _fill(job: ProbeJob, processes: int) -> str:
    """The processes take turns to fill a trial budget. One block past that is still within the share."""
    job.require(processes, ROOM + BLOCK)
    if not job.context_charge:
        raise NotChecked("neither the ledger nor NVML has told a context's size")
    limit, taken = processes * job.context_charge + ROOM, 0
    with contextlib.ExitStack() as running:
        workers = itertools.cycle([running.enter_context(job.worker(limit)) for _ in range(processes)])
        while taken <= ROOM and (last := next(workers)).ask("take", BLOCK):
            taken += BLOCK
    amounts = f"{(limit - ROOM + taken) // MIB} MiB of a trial budget of {limit // MIB} MiB"
    if taken > ROOM:
        raise Failed(f"got {amounts}, with no refusal")
    if not last.was_refused():
        raise NotChecked("the card ran out of memory before the trial budget did")
    if taken < ROOM - BLOCK:
        raise Failed(f"refused at only {amounts}")
    return f"refused at {amounts}"


def _race(workers: list[Worker]) -> list[int]:
    """The kernels that each finishes while all have some queued. So neither CPUs nor neighbours matter."""
    for worker in workers:
        worker.ask("launch", KERNELS, ROUNDS)
    deadline = time.monotonic() + LONGEST_RACE
    first = last = [worker.ask("unfinished") for worker in workers]
    while all(left := [worker.ask("unfinished") for worker in workers]) and time.monotonic() < deadline:
        last = left
        time.sleep(0.02)
    return [before - after for before, after in zip(first, last)]


def judge_slices(workers: list[Worker]) -> tuple[str, str]:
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
    slow, fast = _race(workers)
    if slow + fast < FEWEST_KERNELS:
        raise NotChecked(f"the driver takes {slices}, but too few kernels ran side by side; try an idle GPU")
    said = f"under {slices}, two processes finished {slow} and {fast} kernels"
    if not 2 * slow <= fast <= 4.5 * slow:
        return WARNING, f"this card does not honour time slices, so remove compute=share: {said}"
    return FINE, f"this card honours time slices: {said}"


def time_slices(job: ProbeJob) -> tuple[str, str]:
    """Whether the card honours compute=share: a level and a message. Never a fault, as no job is harmed."""
    short, long = (job.worker(job.budget, time_slice=2 * length) for length in SLICES)  # two divide each
    try:
        job.require(2, 32 * MIB)
        with short as first, long as second:
            time.sleep(1.1)  # the first looks for new contexts once a second
            return judge_slices([first, second])
    except (NotChecked, Failed) as error:
        return WARNING, f"not checked: {error}"


# By topic: the layer that it tests, and the check.
CHECKS: dict[str, tuple[str, Callable[[ProbeJob], str]]] = {
    "total memory": ("view", total_memory),
    "nvidia-smi": ("view", nvidia_smi),
    "free memory": ("driver", free_memory),
    "env -i": ("driver", lambda job: free_memory(job, is_cleared=True)),
    "count": ("driver", count),
    "one process": ("driver", lambda job: _fill(job, 1)),
    "two processes": ("driver", lambda job: _fill(job, 2)),
}


def _tell(level: str, topic: str, message: str) -> None:
    print(MARK + json.dumps(Finding(level, topic, message)), flush=True)


def _examine(place: str, timeout: float) -> None:
    decided = Decided(os.environ)
    if decided.job is None:
        raise NotChecked("the plugin did not act on the job; run `shardguard check` on its node")
    if decided.reason:
        raise NotChecked(f"the job is not capped, because {REASONS.get(decided.reason, decided.reason)}")
    plan = Plan.decode(os.environ.get(VARIABLE, ""))
    if plan.rocm or "driver" not in decided.layers:
        raise NotChecked("the driver layer stands aside on this GPU; choose another with --gres or --node")
    job = ProbeJob(plan, timeout)
    version = job.witness.ask("nvml_card", job.uuid)[0] or "unknown"
    share = f"{job.gpu.step} of {job.gpu.total} shards, a budget of {job.budget // MIB} MiB"
    _tell(FINE, "job", f"{place}: {job.card}, driver {version}; {share}")
    for topic, (layer, check) in CHECKS.items():
        try:
            if layer not in decided.layers:
                raise NotChecked(f"the job does not have the {layer} layer")
            _tell(FINE, topic, check(job))
        except NotChecked as error:
            _tell(WARNING, topic, f"not checked: {error}")
        except Failed as error:
            _tell(FAULT, topic, f"the {layer} layer does not hold: {error}")
    if plan.slices:
        level, message = time_slices(job)
        _tell(level, "compute", message)
    job.witness.close()


def main() -> None:
    """Prints a finding for each of CHECKS, unless a fault of the topic "job" stops it first."""
    place = f"job {os.environ.get('SLURM_JOB_ID')} on {os.environ.get('SLURMD_NODENAME')}"
    try:
        _examine(place, float(sys.argv[1]))
    except (ShardguardError, OSError, ValueError) as error:
        _tell(FAULT, "job", f"{place}: {error}")
