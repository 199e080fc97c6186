"""What the cluster tests say again and again."""

import re
import shlex
import subprocess

from shardguard.plan import Plan
from shardguard.sandbox.cluster import find_program

# Fractions of a 16 GiB GPU with the default headroom, for one, two and three of its four shards.
ONE, TWO, THREE = "0.21875", "0.46875", "0.71875"
# A shell reads SHARDGUARD_FRACTION as a fraction of the visible card, and this one as it was written.
SHOW = "/bin/sh -c 'echo cap=${XLA_PYTHON_CLIENT_MEM_FRACTION:-none}'"
SRUN = "srun --quiet"

NOTICE = "shardguard: this job has 4 GiB of GPU memory (1 of 4 shards of a 16 GiB a100)"


def slurm_release():
    version = subprocess.run([find_program("slurmd"), "-V"], capture_output=True, text=True).stdout
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def on_terminal(command):
    """For a shell. Where its output is no terminal, srun disregards --pty."""
    return f"SHELL=/bin/sh script -qec {shlex.quote(command)} /dev/null"


def caps(output):
    """What each SHOW printed, in order."""
    return re.findall(r"cap=(\S+)", output)


def said(output):
    """shardguard's lines among others."""
    return [line[line.index("shardguard: ") :] for line in output.split("\n") if "shardguard: " in line]


def shares(plan):
    """(the step's shards, the GPU's shards, processes) for each GPU in a value of SHARDGUARD_PLAN."""
    return [(gpu.step, gpu.total, gpu.procs) for gpu in Plan.decode(plan).gpus]


def ours(env):
    """The variables of an environment that shardguard could have written."""
    marks = (
        "SHARDGUARD_",
        "PYTORCH_",
        "XLA_",
        "CUPY_",
        "TF_",
        "JULIA_",
        "FLAGS_",
        "PYTHONPATH",
        "LD_PRELOAD",
    )
    return {name: value for name, value in env.items() if name.startswith(marks)}
