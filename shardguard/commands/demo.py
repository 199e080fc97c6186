"""`shardguard demo`."""

from __future__ import annotations

import argparse

from ..sandbox import cluster, demo
from . import build
from .exits import OK


def run(args: argparse.Namespace) -> int:
    cluster.find_programs()  # before the build, which takes a while
    with build.for_sandbox(args, "cffi") as installation:
        demo.show(installation)
    return OK
