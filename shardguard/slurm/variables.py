"""What Slurm's variables in a task's environment say of its step. A job can change them."""

from __future__ import annotations

from ..sizes import is_count
from . import gres
from .job import Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

SHARDS = "SLURM_SHARDS_ON_NODE"  # the step's total on this node, never one task's
SLURM_LIMIT = "SLURM_SHARD_MEM_PER_GPU"
# "BYTES,PROCS,SHARDS": what --shard-mem promised, and the shards that it chose
ASKED = "SLURM_SHARDGUARD_ASKED"
FIRST_SPECIAL_STEP = 0xFFFFFFF0


def _number(text: str | None) -> int:
    return int(text) if text and is_count(text) else 0


def step_of(env: Mapping[str, str]) -> Step:
    """For a process inside a step. A launch has the step from slurmstepd instead."""
    step = env.get("SLURM_STEP_ID", "")
    is_srun = is_count(step) and int(step) < FIRST_SPECIAL_STEP
    tasks = len(env.get("SLURM_GTIDS", "0").split(","))
    return Step(_number(env.get("SLURM_JOB_ID")), step if is_srun else "batch", tasks)


class StepVariables:
    """A count that is missing or malformed is 0."""

    def __init__(self, step: Step, env: Mapping[str, str]) -> None:
        self.shards = _number(env.get(SHARDS))
        self.gpu_count = _number(env.get("SLURM_GPUS_ON_NODE"))
        binding = "" if step.is_whole_job else env.get("SLURMD_TRES_BIND", "")
        self.shards_per_task = gres.shards_per_task(binding)
        # The PCI addresses in "0000:01:00.0=3002M,…"
        self.limited = [entry.partition("=")[0] for entry in env.get(SLURM_LIMIT, "").split(",") if entry]
        # The other of Slurm's two variables may be left over from an outer step.
        variable = "SLURM_JOB_GPUS" if step.is_whole_job else "SLURM_STEP_GPUS"
        named = env.get(variable, "").split(",", gres.MOST_GPUS)
        self.indices = list(map(int, named)) if all(map(is_count, named)) else []
        size, procs, shards, *_ = map(_number, f"{env.get(ASKED, '')},,".split(",", 3))
        # A step with other shards than --shard-mem chose was asked for in another way.
        self.asked = (size, procs) if size and procs and shards == self.shards else None
