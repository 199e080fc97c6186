"""Holds Slurm shard jobs to their share of a GPU's memory.

Where a site has not installed the plugin, `import shardguard` caps this process and its children.
"""

from __future__ import annotations

import os
import sys

__all__ = ["cap", "fraction"]


def fraction() -> float | None:
    """This process's share of its GPU: 0.25 for one of four shards, and half of that for each of two tasks.

    None outside a shard job. Raises RuntimeError, naming the remedy, where the share cannot be found.
    """
    from . import standalone

    return standalone.fraction()


def cap() -> float | None:
    """Holds this process and its children to their share, and returns it as `fraction` does.

    It changes nothing where the plugin has decided, and returns None after an opt-out.
    """
    from . import standalone

    return standalone.cap()


def _is_the_command() -> bool:
    program: str = (getattr(sys, "argv", None) or [""])[0]
    if program != "-m":
        return os.path.basename(program) == "shardguard"
    # While Python imports the package of a `-m` module, only its own command line names that module.
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read().split(b"\0")[:-1]
    module: bytes = words[-len(sys.argv)].removeprefix(b"-m")
    return module.partition(b".")[0] == b"shardguard"


if {"SLURM_SHARDS_ON_NODE", "SLURM_SHARDGUARD_DECISION"} & os.environ.keys() and not _is_the_command():
    try:
        cap()
    except RuntimeError as error:
        print(f"shardguard: this process is not capped: {error}", file=sys.stderr)
