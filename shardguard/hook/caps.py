"""This process's cap on each of its devices, which it may number otherwise than the plan does."""

import os

from ..frameworks.target import whole_number
from ..plan import VARIABLE, Plan
from . import driver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..plan import Cap, Gpu

# How many workers were started on this node: by torchrun and Accelerate, DeepSpeed, Horovod, Open MPI, Hydra.
LAUNCHERS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)


def current_plan() -> "Plan | None":
    return Plan.decode(os.environ[VARIABLE]) if os.environ.get(VARIABLE) else None


def workers(plan: Plan, env: "Mapping[str, str]") -> int:
    """How many of the task's workers share a GPU, taking them to be spread evenly over its GPUs."""
    # DeepSpeed's name is one that a user's own variable could have, so it counts only beside a rank.
    names = [name for name in LAUNCHERS if name != "LOCAL_SIZE" or "LOCAL_RANK" in env]
    count = next(filter(None, (whole_number(env.get(name, "")) for name in names)), 1)
    # Scripts that give srun's own tasks a launcher's variables count processes that the plan has counted.
    tasks = len(env.get("SLURM_GTIDS", "0").split(","))
    if plan.procs_given or (count == tasks and "TORCHELASTIC_RUN_ID" not in env):
        return 1
    return -(-count // len(plan.gpus))


def share_of(plan: Plan, ordinal: int) -> "Gpu":
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = str(ordinal) if visible is None else "".join(visible.split(",")[ordinal : ordinal + 1]).strip()
    # Asking for the UUID starts the driver, which a plan of one GPU does not need.
    return plan.match(driver.uuid(ordinal) if len(plan.gpus) > 1 else "", entry)


def cap_of(plan: Plan, ordinal: int, memory: int = 0) -> "Cap":
    """`memory` is the device's size, where the framework can tell it."""
    gpu = share_of(plan, ordinal)
    return plan.cap(gpu, gpu.memory or memory or driver.memory(ordinal), workers(plan, os.environ))


def ordinals(plan: Plan) -> "list[int]":
    """The devices that this process sees. With one GPU in the plan, the first stands for any others."""
    return list(range(driver.count() or len(plan.gpus))) if len(plan.gpus) > 1 else [0]
