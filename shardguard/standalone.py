"""The mode without the plugin: the same policy, run by the job's own process, with `scontrol` for the API."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from . import hook, option, plan, policy
from .errors import SettingError, ShareError, SlurmError
from .hook.variables import change_environment
from .inventory.devices import likely_vendor
from .layers import ranks
from .layers.files import Files
from .settings import WITHOUT_LIBRARY, Settings
from .sizes import is_count
from .slurm import allocation, gres, scontrol
from .slurm.decided import Decided
from .slurm.job import Job
from .slurm.variables import SHARDS, step_of
from .text import quote

COUNT = "SHARDGUARD_SHARDS_PER_GPU"
REMEDY = f"set {COUNT} to the number of shards that this GPU is split into"


def _is_decided(env: Mapping[str, str]) -> bool:
    """By the plugin for this job, or by an import in this very step. Anything else is inherited."""
    decided, step = Decided(env), step_of(env)
    return decided.job == str(step.job_id) and decided.import_step in (None, step.name)


def _settings(env: Mapping[str, str]) -> Settings:
    try:
        return Settings(["layers=" + ",".join(WITHOUT_LIBRARY), f"shards_per_gpu={env.get(COUNT, '')}"])
    except SettingError:
        raise ShareError(f"{COUNT}={quote(env[COUNT])} is not a count; {REMEDY}") from None


def _own_part(parts: list[Job], env: Mapping[str, str]) -> Job:
    """Every part of a heterogeneous step has its leader's SLURM_JOB_ID."""
    gpus = set(env.get("SLURM_STEP_GPUS", "").split(",")) - {""}
    shards = int(env[SHARDS]) if is_count(env[SHARDS]) else 0

    def fits(part: Job) -> bool:
        held = gres.job_shards(part.detail)
        return gpus <= set(map(str, held)) and sum(gpu.held for gpu in held.values()) >= shards

    return next(filter(fits, parts), parts[0])


def _allocation(env: Mapping[str, str], settings: Settings) -> allocation.Allocation:
    step = step_of(env)
    if SHARDS not in env or not step.job_id:
        return allocation.Allocation(step, None, [])
    node = env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    job, devices = None, []
    try:
        # SLURM_SHARDS_ON_NODE alone may be left over from the job that submitted this one.
        job = _own_part(scontrol.parts(step.job_id, node), env)
        held = gres.job_shards(job.detail).values()
        if not settings.shards_per_gpu.every and not all(shards.total for shards in held):
            devices = gres.node_devices(scontrol.node_gres(node))
    except SlurmError as error:
        if not env.get(COUNT):
            raise ShareError(f"cannot find this job's share ({error}); {REMEDY}") from None
    try:
        # Slurm's variable tells of its limit: a container may hide the job's cgroup.
        return allocation.resolve(step, env, job, devices, settings, vendor=likely_vendor())
    except ShareError:
        raise ShareError(f"Slurm does not say how many shards this GPU has; {REMEDY}") from None


def _share(gpus: Sequence[plan.Gpu], procs: int | None = None) -> float | None:
    return min((gpu.step / (gpu.total * (procs or gpu.procs)) for gpu in gpus), default=None)


def _request(env: Mapping[str, str]) -> option.Request:
    return option.parse(env.get(option.TWIN, "")) or option.Request()


def _without_library(env: Mapping[str, str]) -> str:
    """SHARDGUARD's value, less the layers that need the plugin's library; "" if it asks for none of them."""
    request = _request(env)
    if not set(request.layers) - set(WITHOUT_LIBRARY):
        return ""
    kept = [word for word in env[option.TWIN].split(",") if not word.startswith("layers=")]
    print(f"shardguard: ignoring layers= in {option.TWIN}, since they need the plugin", file=sys.stderr)
    return ",".join(kept) or "on"


def fraction() -> float | None:
    env = os.environ
    with suppress(ValueError):  # where the plan is damaged, Slurm still knows
        if _is_decided(env) and (own := ranks.own_plan(env)):
            return _share(own.gpus)
    if SHARDS not in env:
        return None
    held = _allocation(env, _settings(env))
    return 1.0 if held.whole else _share(held.gpus, _request(env).procs)


def cap() -> float | None:
    env = dict(os.environ)
    decided = Decided(env)
    if _is_decided(env) and not (decided.import_step and _request(env).off):
        if decided.import_step:
            hook.install()  # this child of a capped process may have been started without PYTHONPATH
        return fraction() if plan.VARIABLE in env else 1.0 if decided.reason == "whole_gpu" else None
    if SHARDS not in env or _request(env).off:
        change_environment(env, policy.without_cap(env))
        return None

    settings = _settings(env)
    held = _allocation(env, settings)
    files = Files(os.path.dirname(__file__))
    outcome = policy.run(env, held, settings, _without_library(env), files)
    if held.gpus:
        outcome.env[policy.DECIDED] += f" step={held.step_name} by=import"
    change_environment(env, outcome.env)
    if env.get("SLURM_LOCALID", "0") == "0":
        for line in outcome.lines:
            print(f"shardguard: {line}", file=sys.stderr)
    if not outcome.decision.plan:
        return 1.0 if held.whole else None
    hook.install()
    return _share(outcome.decision.plan.gpus)
