"""Real jobs in a sandbox, each shown with what it got, and checked against what the text says of it."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import SetupError
from ..frameworks import alloc_conf
from ..frameworks.pytorch import HIDING, VARIABLE
from ..installation import Installation
from ..text import quote
from .cluster import Cluster

SETTINGS = "gpu_memory=16G"
UNSET = "(not set)"
SCRIPT = f'#!/bin/sh\necho "{VARIABLE}=${{{VARIABLE}-{UNSET}}}"\n'


class Scene(NamedTuple):
    caption: str
    flags: str
    fraction: str = ""  # of the GPU, for each task; "" for no cap
    tasks: int = 1


SCENES = (
    Scene("One shard of four: a quarter, less 512 MiB for the CUDA context", "--gres=shard:1", "0.21875"),
    Scene("Two shards: half, less the same", "--gres=shard:2", "0.46875"),
    Scene("Two tasks divide their three shards", "--gres=shard:3 -n2", "0.34375", tasks=2),
    Scene("A user can opt out, unless the site sets allow_off=no", "--gres=shard:1 --shardguard=off"),
    Scene("A job with a whole GPU is untouched", "--gres=gpu:1"),
    Scene("So is a job without shards", ""),
)


def _play(cluster: Cluster, scene: Scene) -> None:
    command = ["srun", *scene.flags.split(), "./show-cap"]
    print(f"\n# {scene.caption}.\n$ {' '.join(command)}", flush=True)
    result = cluster.run(
        "env", *(f"-u{name}" for name in (VARIABLE, *HIDING)), command[0], "-Q", *command[1:]
    )
    print(result.stderr + result.stdout, end="", flush=True)
    value = f"{alloc_conf.FRACTION}:{scene.fraction}" if scene.fraction else UNSET
    if result.returncode or result.stdout != f"{VARIABLE}={value}\n" * scene.tasks:
        raise SetupError(
            f"the demo failed: that job should have printed {VARIABLE}={value}, "
            f"but it exited with {result.returncode} and printed {quote(result.stdout)}"
        )


def show(installation: Installation) -> None:
    with Cluster(installation, SETTINGS) as cluster:
        script = cluster.work / "show-cap"
        script.write_text(SCRIPT)
        script.chmod(0o755)
        major, minor = cluster.release
        print(f"A throwaway Slurm {major}.{minor:02d} cluster is up, on loopback, with the plugin enabled.")
        print("Its node has two 16 GiB GPUs of 4 shards each. They are stand-ins: no GPU is used.")
        print(f"The jobs are real, and each prints its {VARIABLE}.")
        for scene in SCENES:
            _play(cluster, scene)
        print("\n# The admin reads this in slurmd's log.")
        for line in cluster.log().splitlines():
            if "shardguard: " in line:
                print(line[line.index("shardguard: ") :])
    print("\nThe cluster is gone. `shardguard sandbox` opens a shell in another.")
