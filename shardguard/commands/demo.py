"""`shardguard demo`."""

from __future__ import annotations

import argparse

from ..sandbox import cluster, demo
from . import build
from .exits import OK


def run(args: argparse.Namespace) -> int:
    for program in ("munged", "slurmctld", "slurmd", "srun"):  # before the build, which takes a while
        cluster.find_program(program)
    with build.for_sandbox(args, "cffi") as installation:
        demo.show(installation)
    return OK
