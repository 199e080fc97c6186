"""What the driver layer adds to a program.

Its cost for each request is timed over a kernel that answers at once, beside the same requests without it.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.bench._report import Report
from tests.guard.job import Job, share
from tests.guard.probe import OUT
from tests.guard.toolchain import NATIVE
from tests.helpers.simgpu import SimulatedGpus

RUNS = 5
CONTEXT_MS, STARTERS = 100, 32
PAIR_TARGET_NS, QUERY_TARGET_NS, FOREIGN_TARGET_NS = 100, 500, 5


def program():
    return NATIVE.compile("timing", ["timing.c"], "-O2")


def instant_env(job):
    kernel = NATIVE.shared("libinstant.so", "instant_kernel.c", "-O2")
    return job.env(shares=[share("0", "GPU-0", 65536)], LD_PRELOAD=f"{NATIVE.library()}:{kernel}")


def timing(env, *arguments):
    return [float(word) for word in subprocess.check_output([program(), *arguments], env=env).split()]


def calls(job, live):
    """For each of timing.c's measurements, the medians of the bare figure and of what the library adds."""
    runs = [timing(instant_env(job), "calls", str(live)) for _ in range(RUNS)]
    return [
        (statistics.median(run[i] for run in runs), statistics.median(run[i + 1] - run[i] for run in runs))
        for i in range(0, len(runs[0]), 2)
    ]


@contextlib.contextmanager
def siblings(job, count):
    """Meanwhile so many other processes of the job hold memory, and allocate and free."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as running:
        for _ in range(count):
            sibling = running.enter_context(
                subprocess.Popen([program(), "sibling"], env=instant_env(job), **pipes)
            )
            assert sibling.stdout.readline()
        yield


def start_together(job, count):
    """Milliseconds until so many processes each have a context that takes CONTEXT_MS to make."""
    starters = [job.process() for _ in range(count)]
    for starter in starters:
        starter.cuInit(0)
        starter.address("cuDevicePrimaryCtxRetain")
        starter.interfere("kernel allocates", milliseconds=CONTEXT_MS)
    start = time.perf_counter()
    for starter in starters:
        starter.send(starter.address("cuDevicePrimaryCtxRetain"), OUT, 0)
    assert not any(starter.receive()[0] % 2**32 for starter in starters)
    elapsed = (time.perf_counter() - start) * 1000
    job.end()
    return elapsed


def measure(job, report):
    for live, processes in ((1, 1), (10_000, 1), (10_000, 32)):
        with siblings(job, processes - 1):
            *rows, (_, foreign) = calls(job, live)
        print(f"{'':8}  {live:,} live, {processes} in the job:")
        for what, target, (cold, ordinary, tight) in (
            ("a charge and its credit", PAIR_TARGET_NS, rows[:3]),
            ("a query of free memory", QUERY_TARGET_NS, rows[3:]),
        ):
            report.at_most(f"ns for {what} at 400 a second, in bursts of 10", ordinary[1], target)
            report.at_most(f"ns for {what} in a tight loop", tight[1], target)
            print(f"{cold[1]:8.2f}  ns for the first of a burst, with cold caches")
    report.at_most("ns added to an ioctl that is not NVIDIA's", foreign, FOREIGN_TARGET_NS)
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
        gpus = SimulatedGpus(Path(folder, "gpus"), context_mib=16)
        measure(Job(Path(folder), NATIVE, [share()], 16, gpus.env(), view=True), report)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
