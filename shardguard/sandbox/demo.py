"""Real jobs in a sandbox, each shown with what it got, and checked against what the text says of it."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import SetupError
from ..frameworks import alloc_conf
from ..frameworks.pytorch import HIDING, VARIABLE
from ..installation import Installation
from ..text import quote
from .cluster import Cluster
from .config import Layout

CARD_MIB = 16384
UNSET = "(not set)"
SCRIPT = f'#!/bin/sh\necho "{VARIABLE}=${{{VARIABLE}-{UNSET}}}"\n'
SIZE = "nvidia-smi --query-gpu=memory.total --format=csv,noheader"


class DemoJob(NamedTuple):
    command: str
    prints: list[str]  # its last lines
    status: int = 0


def _setting(flags: str, fraction: str = "", tasks: int = 1) -> DemoJob:
    value = f"{alloc_conf.FRACTION}:{fraction}" if fraction else UNSET
    return DemoJob(f"srun {flags} ./show-cap", [f"{VARIABLE}={value}"] * tasks)


# Each job keeps its memory until its scene ends.
SCENES = {
    "A job with one shard of four sees a GPU of that size": [
        DemoJob(f"srun --gres=shard:1 {SIZE}", ["4096 MiB"])
    ],
    "Without shardguard, a greedy job takes the whole card, and its neighbour fails": [
        DemoJob(
            "srun --gres=shard:1 --shardguard=off take-gpu-memory --hold",
            ["out of memory after 15872 MiB"],
            1,
        ),
        DemoJob(
            "srun --gres=shard:3 --shardguard=off take-gpu-memory 10000", ["out of memory after 0 MiB"], 1
        ),
    ],
    "With it, the greedy job is stopped at its share, and its neighbour finishes": [
        DemoJob("srun --gres=shard:1 take-gpu-memory --hold", ["out of memory after 3584 MiB"], 1),
        DemoJob("srun --gres=shard:3 take-gpu-memory 10000", ["took 10000 MiB"]),
    ],
    "PyTorch's allocator gets those 4096 MiB less 512 for the CUDA context, as a fraction of the real card": [
        _setting("--gres=shard:1", "0.21875")
    ],
    "Two tasks divide their three shards": [_setting("--gres=shard:3 -n2", "0.34375", tasks=2)],
    "A job with a whole GPU is untouched, like any job without shards": [_setting("--gres=gpu:1")],
}


def _check(job: DemoJob, status: int, output: str) -> None:
    if status != job.status or output.splitlines()[-len(job.prints) :] != job.prints:
        raise SetupError(
            f"the demo failed: that job should have printed {job.prints[-1]}, "
            f"but it exited with {status} and printed {quote(output)}"
        )


def _show(output: str) -> None:
    """Leaves out srun's own line about a task's exit status."""
    print(
        "".join(line for line in output.splitlines(True) if not line.startswith("srun: ")), end="", flush=True
    )


@contextlib.contextmanager
def _running(cluster: Cluster, job: DemoJob) -> Iterator[None]:
    holds = "--hold" in job.command
    print(f"$ {job.command}{' &' * holds}", flush=True)
    command = ["env", *(f"-u{name}" for name in (VARIABLE, *HIDING)), *shlex.split(job.command)]
    if not holds:
        result = cluster.run(*command)
        _show(result.stderr + result.stdout)
        _check(job, result.returncode, result.stdout)
        yield
        return
    with cluster.popen(*command, stdin=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        output = ""
        for line in process.stdout:
            output += line
            if line.startswith(("took", "out of memory")):
                break
        _show(output)
        yield
        process.communicate(timeout=60)
    _check(job, process.returncode, output)


def show(installation: Installation) -> None:
    layout, settings = Layout.of([("a100", 4)]), f"gpu_memory={CARD_MIB}M"
    with Cluster(installation, settings, [layout], simulated_mib=[CARD_MIB]) as cluster:
        script = cluster.work / "show-cap"
        script.write_text(SCRIPT)
        script.chmod(0o755)
        major, minor = cluster.release
        print(f"A throwaway Slurm {major}.{minor:02d} cluster is up, on loopback.")
        print(
            "Its node has a 16 GiB GPU of 4 shards. The GPU and its driver are simulated; the jobs are real."
        )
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
