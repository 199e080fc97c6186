"""The variables that give a process outside a job's steps that job's GPUs, layers and ledger."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping

from .. import policy, record
from ..errors import ShareError
from ..inventory.slurmd import sees_every_gpu
from ..slurm.allocation import Allocation
from ..text import plain
from .job import REASONS, RunningJob


def variables(job: RunningJob, env: Mapping[str, str]) -> dict[str, str | None]:
    """What gives this shell the job's GPUs and its cap. None unsets a variable."""
    if not job.is_here:
        raise ShareError(f"job {job.id} runs on {job.node}; ask for --exports there, or run `exec` there")
    if job.reason == "not_enabled" or not job.held.gpus:
        raise ShareError(f"job {job.id} has nothing to export: {REASONS[job.reason]}")
    held, changes = job.held, {}
    # A UUID names the same GPU inside a device cgroup and outside it. An index does not.
    if all(gpu.uuid for gpu in held.gpus) or sees_every_gpu():
        gpus = [gpu.changed(id=gpu.uuid or str(gpu.index)) for gpu in held.gpus]
        held = Allocation(held.step, held.job, gpus, held.whole)
        name = "ROCR_VISIBLE_DEVICES" if held.is_rocm else "CUDA_VISIBLE_DEVICES"
        changes[name] = ",".join(gpu.id for gpu in gpus)
    own = {name: value for name, value in env.items() if name != "SHARDGUARD"}  # only the job's option counts
    outcome = policy.run({**own, **changes}, held, job.settings, job.flag, job.files())
    job.notes += outcome.lines if not job.reason else [f"no cap: {REASONS[job.reason]}"]
    new = outcome.env
    if record.preloads_library(own):
        new.setdefault(record.WROTE, "")  # the library carries on only what a record has, if there is one
    if (plan := outcome.decision.plan) and plan.view and not outcome.decision.reason:
        new["SHARDGUARD_FRACTION"] = plan.visible_fraction()  # the shell that reads these converts nothing
    names = {name for name in {*own, *new} if own.get(name) != new.get(name)}
    names.update(record.written(new), (n for n in new if n == record.WROTE or n.startswith(record.WAS)))
    shell_name = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
    return {**changes, **{n: new.get(n) for n in sorted(names - {policy.DECIDED}) if shell_name.fullmatch(n)}}


def where_capped(job: RunningJob, env: Mapping[str, str]) -> dict[str, str | None]:
    """Like `variables`, but a job that the plugin leaves alone is no error, and gets none."""
    if job.is_here and job.reason in ("no_shards", "not_enabled"):
        return {}
    changes = variables(job, env)
    if not job.reason and "driver" in job.layers and not job.files().ledger:
        job.notes.append(
            f"job {job.id} has no shard step on this node, and so no ledger: "
            "each process is held to the budget alone; `srun --pty bash` counts them together"
        )
    return changes


def callers_environment() -> dict[str, str]:
    """As it was given. The driver layer hides its entries from `os.environ`, and Python adds LC_CTYPE."""
    with open("/proc/self/environ", "rb") as file:
        entries = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0")]
    return {name: value for name, equals, value in reversed(entries) if name and equals}


def print_lines(changes: Mapping[str, str | None], job: RunningJob) -> None:
    for name, value in changes.items():
        line = f"unset {name}\n" if value is None else f"export {name}={shlex.quote(value)}\n"
        sys.stdout.buffer.write(os.fsencode(line))
    print_notes(job)


def print_notes(job: RunningJob) -> None:
    for note in job.notes:
        print(f"shardguard: {plain(note)}", file=sys.stderr, flush=True)
