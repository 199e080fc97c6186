"""Real jobs in a sandbox, each shown with what it got, and checked against what the text says of it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from subprocess import PIPE, STDOUT
from typing import NamedTuple

from ..errors import SetupError
from ..frameworks import alloc_conf
from ..frameworks.pytorch import HIDING, VARIABLE
from ..installation import Installation
from ..text import quote
from .cluster import Cluster
from .config import Layout

CARD_MIB = 16384
UNSET, FULL = "(not set)", "out of memory after"
SCRIPT = f'#!/bin/sh\necho "{VARIABLE}=${{{VARIABLE}-{UNSET}}}"\n'
SIZE = "nvidia-smi --query-gpu=memory.total --format=csv,noheader"


class DemoJob(NamedTuple):
    arguments: str  # of srun
    prints: list[str]
    status: int = 0


def _setting(flags: str, fraction: str = "", tasks: int = 1) -> DemoJob:
    value = f"{alloc_conf.FRACTION}:{fraction}" if fraction else UNSET
    return DemoJob(f"{flags} ./show-cap", [f"{VARIABLE}={value}"] * tasks)


# With --hold, a job keeps its memory until its scene ends.
SCENES = {
    "A job with one shard of four sees a GPU of that size": [DemoJob(f"--gres=shard:1 {SIZE}", ["4096 MiB"])],
    "Without shardguard, a greedy job takes the whole card, and its neighbour fails": [
        DemoJob("--gres=shard:1 --shardguard=off take-gpu-memory --hold", [f"{FULL} 15872 MiB"], 1),
        DemoJob("--gres=shard:3 --shardguard=off take-gpu-memory 10000", [f"{FULL} 0 MiB"], 1),
    ],
    "With it, the greedy job is stopped at its share, and its neighbour finishes": [
        DemoJob("--gres=shard:1 take-gpu-memory --hold", [f"{FULL} 3584 MiB"], 1),
        DemoJob("--gres=shard:3 take-gpu-memory 10000", ["took 10000 MiB"]),
    ],
    "PyTorch's allocator gets those 4096 MiB less 512 for the CUDA context, as a fraction of the real card": [
        _setting("--gres=shard:1", "0.21875")
    ],
    "Two tasks divide their three shards": [_setting("--gres=shard:3 -n2", "0.34375", tasks=2)],
    "A job with a whole GPU is untouched, like any job without shards": [_setting("--gres=gpu:1")],
}


@contextlib.contextmanager
def _running(cluster: Cluster, job: DemoJob) -> Iterator[None]:
    holds, lines = "--hold" in job.arguments, []
    print(f"$ srun {job.arguments}{' &' if holds else ''}", flush=True)
    srun = ["env", *(f"-u{name}" for name in (VARIABLE, *HIDING)), "timeout", "120", "srun"]
    with cluster.popen(*srun, *job.arguments.split(), stdin=PIPE, stderr=STDOUT) as process:
        for line in process.stdout or ():
            lines.append(line.rstrip())
            if not line.startswith("srun: "):  # such as its report of a task's exit status
                print(line, end="", flush=True)
            if holds and line.startswith(("took", FULL)):
                break
        yield
        process.communicate()
    if process.returncode != job.status or [line for line in lines if line in job.prints] != job.prints:
        raise SetupError(
            f"the demo failed: that job should have printed {job.prints[-1]}, "
            f"but it exited with {process.returncode} and printed {quote('; '.join(lines))}"
        )


def show(installation: Installation) -> None:
    layout, settings = Layout.of([("a100", 4)]), f"gpu_memory={CARD_MIB}M"
    with Cluster(installation, settings, [layout], simulated_mib=[CARD_MIB]) as cluster:
        script = cluster.work / "show-cap"
        script.write_text(SCRIPT)
        script.chmod(0o755)
        major, minor = cluster.release
        print(f"A throwaway Slurm {major}.{minor:02d} cluster is up, on loopback.")
        print("It has a 16 GiB GPU of 4 shards. The GPU and its driver are simulated; the jobs are real.")
        for caption, jobs in SCENES.items():
            print(f"\n# {caption}.")
            with contextlib.ExitStack() as scene:
                for job in jobs:
                    scene.enter_context(_running(cluster, job))
        print("\n# The admin reads this in slurmd's log.")
        for line in cluster.log().splitlines():
            if "shardguard: job=" in line:
                print(line[line.index("shardguard: ") :])
    print("\nThe cluster is gone. `shardguard sandbox --simulate` opens a shell in another.")
