"""How `compute=share` divides a real GPU. The report has each job's rate over its program's rate alone.

The bounds come from a prototype's figures on an H200. On a simulated GPU, which runs no kernels, a check
compares the time slices and is then skipped.
"""

import contextlib
import functools
import json
import os
import subprocess
import time
from typing import NamedTuple

import pytest

from shardguard.check.worker import PTX
from tests.guard.job import Job, share
from tests.hardware import machine

BURN = (machine.PROGRAMS / "burn.py").read_text()
SETTLING, MEASURING = 1.5, 2.5  # seconds; a process follows its job's other contexts once a second


class Load(NamedTuple):
    """A job."""

    shards: int
    time_slice: int  # that each of its contexts should get
    processes: int = 1
    kind: str = "saturating"


def program(kind):
    return [machine.PYTHON if kind == "resnet" else machine.PLAIN_PYTHON, "-c", BURN, kind, PTX.decode()]


def measure(starters, expected_slices):
    """The rate of each program while all are at work. A starter is Popen, with a command."""
    with contextlib.ExitStack() as running:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": None}
        processes = []
        for start in starters:
            processes.append(running.enter_context(start(**pipes)))
            assert processes[-1].stdout.readline() == "ready\n"
        begin = time.monotonic() + SETTLING
        for process in processes:
            print(begin, begin + MEASURING, file=process.stdin, flush=True)
        rates, slices, have_run = zip(*(json.loads(process.stdout.readline()) for process in processes))
    assert list(slices) == expected_slices
    if not all(have_run):
        pytest.skip("the time slices are right, but this GPU runs no kernels")
    return rates


@pytest.fixture
def divide(real_gpu, tmp_path_factory, figure):
    """Gives each job's rate, over that of one of its processes alone and without a time slice of ours."""
    driver_env = {**os.environ, "CUDA_VISIBLE_DEVICES": real_gpu.uuid}

    def rates(loads, total, is_on):
        starters, slices = [], []
        for load in loads:
            # The memory of the whole card, so that a small share has room for its contexts.
            gpu = share(real_gpu.uuid, real_gpu.uuid, real_gpu.memory_mib * total, total, load.shards)
            job = Job(tmp_path_factory.mktemp("job"), machine.TOOLCHAIN, [gpu], 512, driver_env)
            job.slices = [gpu.time_slice] if is_on else ()
            start = functools.partial(subprocess.Popen, program(load.kind), env=job.env(), text=True)
            starters += [start] * load.processes
            slices += [load.time_slice if is_on else 0] * load.processes
        each = iter(measure(starters, slices))
        return [sum(next(each) for _ in range(load.processes)) for load in loads]

    def alone(kind):
        kept = tmp_path_factory.getbasetemp() / f"alone-{kind}"  # for the later checks' processes
        if not kept.exists():
            kept.write_text(str(rates([Load(1, 0, kind=kind)], 2, False)[0]))
        return float(kept.read_text())

    def divide(*loads, total, is_on=True):
        parts = [rate / alone(load.kind) for load, rate in zip(loads, rates(loads, total, is_on))]
        jobs = " beside ".join(f"{load.processes} {load.kind} on {load.shards}" for load in loads)
        found = " and ".join(f"{part:.2f}" for part in parts)
        figure(f"compute={'share' if is_on else 'off'}, {jobs} of {total} shards: rates of {found}")
        return parts

    return divide


@pytest.mark.parametrize(
    ("total", "first", "second", "ratio", "tolerance", "loss"),
    [
        pytest.param(4, Load(1, 2048), Load(3, 6144), 3, 0.15, 0.05, id="1 and 3 of 4"),
        pytest.param(8, Load(1, 1024), Load(3, 3072), 3, 0.15, 0.05, id="1 and 3 of 8"),
        pytest.param(16, Load(1, 512), Load(3, 1536), 3, 0.15, 0.15, id="1 and 3 of 16"),
        pytest.param(8, Load(1, 1024), Load(7, 7168), 7, 0.3, 0.05, id="1 and 7 of 8"),
        pytest.param(4, Load(1, 2048), Load(1, 512, processes=4), 1, 0.15, 0.2, id="four processes"),
        pytest.param(8, Load(1, 1024, kind="long"), Load(3, 3072), 3, 0.3, 0.05, id="long kernels"),
    ],
)
def test_busy_jobs_divide_the_card_by_shards_and_without_the_setting_by_processes(
    divide, total, first, second, ratio, tolerance, loss
):
    parts, control = divide(first, second, total=total), divide(first, second, total=total, is_on=False)
    assert parts[1] / parts[0] == pytest.approx(ratio, rel=tolerance)
    assert control[1] / control[0] == pytest.approx(second.processes, rel=tolerance)
    assert sum(parts) >= (1 - loss) * sum(control)


def test_a_job_alone_keeps_the_whole_card_under_the_shortest_slice(divide):
    assert divide(Load(1, 512), total=16)[0] >= 0.95


def test_a_job_that_synchronises_often_gains_beside_a_smaller_saturating_one(divide):
    loads = Load(3, 3072, kind="chatty"), Load(1, 1024)
    assert divide(*loads, total=8)[0] > divide(*loads, total=8, is_on=False)[0]


def test_of_two_trainings_the_larger_share_is_faster_and_little_is_lost(kernels, divide):
    machine.need("torchvision")
    loads = Load(1, 1024, kind="resnet"), Load(3, 3072, kind="resnet")
    parts, control = divide(*loads, total=8), divide(*loads, total=8, is_on=False)
    assert parts[1] > 1.2 * parts[0] and sum(parts) >= 0.95 * sum(control)


def test_jobs_of_1_and_3_shards_divide_the_card_so_through_srun(cluster):
    def rates(settings, slices):
        cluster.configure(settings)
        commands = [["srun", "-u", f"--gres=shard:{n}", *program("saturating")] for n in (1, 3)]
        found = measure([functools.partial(cluster.popen, *command) for command in commands], slices)
        print(f"{settings or 'control'}: {found[0]:.2f} and {found[1]:.2f} batches a second")
        return found

    weighted, control = rates("compute=share", [2048, 6144]), rates("", [0, 0])
    assert weighted[1] / weighted[0] == pytest.approx(3, rel=0.15)
    assert sum(weighted) >= 0.95 * sum(control)


def test_check_finds_that_the_card_honours_time_slices(kernels, cluster):
    cluster.configure("compute=share")
    report = json.loads(cluster.run(cluster.installation.command, "check", "--job", "--json").stdout)
    [found] = [found for found in report["checks"] if found["topic"] == "compute"]
    print(found["message"])
    assert found["level"] == "ok"
