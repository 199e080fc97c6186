"""Generates jobs from a seed, with what is true of each by its making. Sizes are in MiB."""

import random
from typing import NamedTuple

from tests.helpers.clusters import ESCAPE, PYTHON

SHARDS, SHARD, CONTEXT, HEADROOM = 8, 4096, 400, 512
# The agent's readings are at most 5 s apart, and cannot see an escape between two of them.
ESCAPE_SECONDS = 11
LAUNCHERS = {"sbatch": 6, "salloc": 2, "srun": 2}
PHASES = {"spike": 4, "step": 4, "tasks": 2, "unequal": 1, "pair": 2, "daemon": 2, "escape": 0.5}
PHASES.update(hidden_escape=0.5)
FATES = {"completes": 18, "refused": 2, "recovers": 1, "requeued": 2, "idle": 1, "partial_step": 1}
FATES.update(fails=1, step_fails=1, cancelled=1, traps_cancel=1, killed_program=1, over=1)
NEED_STEPS = ("step", "tasks", "unequal", "step_fails", "partial_step")
ESCAPES = ("escape", "hidden_escape")
# `./bare` starts a program as a static launcher would, so the library does not know that it was left out.
BARE = f"""#!{PYTHON} -IS
import ctypes, os, sys
words = [b"env", *map(str.encode, sys.argv[1:]), None]
env = open("/proc/self/environ", "rb").read().replace(b"LD_PRELOAD=", b"UNUSED=").split(b"\\0")
arrays = [(ctypes.c_char_p * len(strings))(*strings) for strings in (words, [*filter(None, env), None])]
execve = {{"x86_64": 59, "aarch64": 221}}[os.uname().machine]
ctypes.CDLL(None).syscall(execve, b"/usr/bin/env", *arrays)
"""

# What cuts a job short. The job's second submission, with AGAIN set, runs to its end.
MISHAPS = {
    "fails": "exit 1",
    "step_fails": "srun -n1 sh -c 'take-gpu-memory 100; exit 1'; exit 0",
    "cancelled": "scancel $SLURM_JOB_ID; sleep 60; exit 1",
    "traps_cancel": "trap 'exit 0' TERM; scancel $SLURM_JOB_ID; sleep 60 & wait; exit 0",
    "killed_program": "sleep 3 | {run}timeout -s KILL 2 take-gpu-memory --hold 100; exit 0",
    "requeued": "scontrol requeue $SLURM_JOB_ID; sleep 60; exit 1",
}


class Job(NamedTuple):
    launcher: str
    fate: str
    phases: list[str]
    shards: int
    script: str
    need: int  # the budget that holds it with 20% to spare, where a step's tasks get equal parts

    @property
    def is_refused(self):
        return self.fate in ("refused", "recovers")

    @property
    def is_whole_and_oversized(self):
        """It did all of its work, all under the library, and one shard less would have held that."""
        is_whole = self.fate in ("completes", "requeued") and not {*self.phases} & {*ESCAPES}
        return is_whole and self.need <= (self.shards - 1) * SHARD


def _hold(mib, seconds=2):
    return f"sleep {seconds} | take-gpu-memory --hold {mib}"


def _phase(kind, size, run):
    """A command whose processes take `size` together, contexts included. `run` puts a command on the node."""
    one, half = size - CONTEXT, size // 2 - CONTEXT
    commands = {
        "spike": f"take-gpu-memory {one}",
        "pair": f"{_hold(half)} & {_hold(half)} && wait $!",
        "daemon": f'f=$(mktemp -u); (setsid sh -c "{_hold(one)}; echo \\$? >$f" &); '
        "until [ -s $f ]; do sleep 0.5; done; read code <$f; rm $f; exit $code",
        "hidden_escape": f"sleep {ESCAPE_SECONDS} | ./bare take-gpu-memory --hold {one}",
        "escape": f"sleep {ESCAPE_SECONDS} | env LD_PRELOAD= {ESCAPE} take-gpu-memory --hold {one}",
    }
    steps = {
        "step": f"srun -n1 take-gpu-memory {one}",
        "tasks": f"srun -n2 sh -c '{_hold(half)}'",
        "unequal": f"srun -n2 sh -c '{_hold(f'$((SLURM_PROCID ? 64 : {half}))')}'",
    }
    return (steps.get(kind) or f"{run}sh -c '{commands[kind]}'") + " || exit"


def _job(draw):
    def one_of(weights, allowed=lambda name: True):
        names = list(filter(allowed, weights))
        return draw.choices(names, [weights[name] for name in names])[0]

    def suits(name):
        return not (launcher == "srun" and name in NEED_STEPS) and (
            name != "requeued" or launcher == "sbatch"
        )

    launcher = one_of(LAUNCHERS)
    fate, run = one_of(FATES, suits), "srun -n1 " if launcher == "salloc" else ""
    shards = draw.randint(1, 4) if fate in ("refused", "recovers", "over") else draw.randint(2, SHARDS - 1)
    room = shards * SHARD - 2 * HEADROOM
    kinds = [one_of(PHASES, suits) for _ in range(draw.randint(1, 3))] if fate != "idle" else []
    sizes = [1000 + int((room - 1000) * draw.random() ** 2) for _ in kinds]
    lines = [_phase(kind, size, run) for kind, size in zip(kinds, sizes)]
    small, large = _phase("spike", 1000, run), shards * SHARD + draw.randint(100, 2 * SHARD)
    too_much = f"{run}take-gpu-memory --block {large} {large}"
    if fate in MISHAPS:
        mishap = f'[ -n "$AGAIN" ] || {{ {MISHAPS[fate].format(run=run)}; }}'
        # Each would mislead: the peak comes after the mishap, or in the run before the last.
        first_run = ['if [ -z "$SLURM_RESTART_COUNT" ]; then', *lines, mishap, "fi", small]
        lines = first_run if fate == "requeued" else [small, mishap, *lines]
    lines += {
        "refused": [too_much],
        "recovers": [f"{too_much} || {run}take-gpu-memory 100"],
        "over": [_phase(draw.choice(ESCAPES), large, run)],
        "idle": [f"{run}sleep 3"],
        "partial_step": [f"srun -n1 --gres=shard:$TYPE:{shards - 1} take-gpu-memory 100"],
    }.get(fate, [])
    procs = [2 if kind in ("tasks", "unequal", "pair") else 1 for kind in kinds]
    need = max((size * 6 // 5 + count * HEADROOM for size, count in zip(sizes, procs)), default=0)
    return Job(launcher, fate, kinds, shards, "\n".join(["#!/bin/bash", *lines, ""]), need)


def generate(seed, count):
    draw = random.Random(seed)
    return [_job(draw) for _ in range(count)]
