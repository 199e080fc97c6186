"""Runs Slurm's own commands, each with a time limit."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping
from typing import IO

from ..errors import SlurmError
from ..text import quote

# A user's defaults for these commands would hide rows or change their form.
DEFAULTS = ("SINFO_", "SQUEUE_", "SCONTROL_", "SACCT_")
# Slurm's other variables describe the caller's job, or hold the user's defaults for srun.
KEPT = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET")
DROPPED = ("SLURM_", "SLURMD_", "SRUN_", "_SLURM_SPANK_")
FOR_NEW_JOB = ("SLURM_ACCOUNT", "SLURM_QOS", "SLURM_RESERVATION")


def program(name: str) -> str | None:
    """Daemons are in folders that a user's PATH leaves out."""
    client = shutil.which("sinfo")
    beside = os.path.join(os.path.dirname(os.path.realpath(client)), "../sbin") if client else "/usr/sbin"
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:{beside}:/usr/sbin")


def outside_job(*kept: str) -> dict[str, str]:
    """The environment for an srun that must not start a step of the caller's job."""
    return {k: v for k, v in os.environ.items() if k in (*KEPT, *kept) or not k.startswith(DROPPED)}


def run(
    timeout: float,
    name: str,
    *arguments: str,
    env: Mapping[str, str] = os.environ,
    to: IO[str] | None = None,
) -> str:
    """The command's output, unless that goes `to` a file."""
    try:
        result = subprocess.run(
            [program(name) or name, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=to or subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="surrogateescape",
            timeout=timeout,
            env={key: value for key, value in env.items() if not key.startswith(DEFAULTS)},
        )
    except subprocess.TimeoutExpired:
        remedy = "raise --timeout" if name == "sacct" else "try `scontrol ping`"  # sacct asks slurmdbd
        raise SlurmError(f"{name} did not answer within {timeout:g} s; {remedy}") from None
    except OSError as error:
        raise SlurmError(f"cannot run {name}: {error.strerror}; put Slurm's commands on PATH") from None
    if result.returncode != 0:
        last = (result.stderr or result.stdout or "").strip().rpartition("\n")[2]
        cause = "; slurmdbd's MaxQueryTimeRange allows less, so shorten --since" * ("Too wide" in last)
        raise SlurmError(f"{name} failed: {quote(last)}{cause}")
    return result.stdout
