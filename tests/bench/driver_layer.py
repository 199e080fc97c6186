"""What the driver layer adds to a program, beside the bare simulated driver."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench._report import Report
from tests.guard.job import Job, share
from tests.guard.probe import OUT
from tests.guard.toolchain import NATIVE
from tests.simgpu import SimulatedGpus

RUNS = 25
CONTEXT_MS, STARTERS = 100, 32


def timing(env, *arguments):
    program = NATIVE.compile("timing", ["timing.c"], "-O2")
    return [float(word) for word in subprocess.check_output([program, *arguments], env=env).split()]


def calls(job, live):
    """The best of each of timing.c's figures: bare, and guarded. The runs alternate."""
    both = job.env(LD_PRELOAD=None), job.env()
    runs = [[timing(env, "calls", str(live)) for env in both] for _ in range(RUNS)]
    return [[min(figures) for figures in zip(*side)] for side in zip(*runs)]


def start_together(job, count):
    """Milliseconds until so many processes each have a context that takes CONTEXT_MS to make."""
    starters = [job.process() for _ in range(count)]
    for starter in starters:
        starter.cuInit(0)
        starter.address("cuDevicePrimaryCtxRetain")
        starter.interfere("cuDevicePrimaryCtxRetain", milliseconds=CONTEXT_MS)
    start = time.perf_counter()
    for starter in starters:
        starter.send(starter.address("cuDevicePrimaryCtxRetain"), OUT, 0)
    assert not any(starter.receive()[0] % 2**32 for starter in starters)
    elapsed = (time.perf_counter() - start) * 1000
    job.end()
    return elapsed


def measure(job, report):
    for live in (1, 10_000):
        (first, pair, launch), (guarded_first, guarded_pair, guarded_launch) = calls(job, live)
        report.at_most(
            f"ns added to {pair:.0f} per allocate and free, {live:,} live", guarded_pair - pair, 80
        )
    print(f"{guarded_first - first:8.2f}  ns outside a tight loop, where each call checks the ledger's file")
    # It is the same code, so the target only allows for noise.
    report.at_most(f"ns added to {launch:.1f} per kernel launch", guarded_launch - launch, 0.5)
    variables = [f"{name}={value}" for name, value in job.env(LD_LIBRARY_PATH=None).items()]
    bare, added = timing({}, "spawn", *variables)
    report.at_most(f"ms added to {bare / 1e6:.2f} per process without CUDA", added / 1e6, 0.15)
    one, many = (min(start_together(job, count) for _ in range(3)) for count in (1, STARTERS))
    report.at_most(
        f"times as long for {STARTERS} contexts at once as the {one:.0f} ms of one", many / one, 1.5
    )


def main():
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        gpus = SimulatedGpus(Path(folder, "gpus"))
        measure(Job(Path(folder), NATIVE, [share()], 16, gpus.env()), report)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
