"""This process's cap on each of its devices, which it may number otherwise than the plan does."""

import os
from collections.abc import Mapping
from contextlib import suppress

from ..frameworks.target import whole_number
from ..layers.ranks import own_plan
from ..plan import VARIABLE, Cap, Gpu, Plan
from ..sizes import describe
from . import driver, peaks
from .faults import tell

# Each launcher's variable for its number of workers on this node, and that for a worker's rank among them.
LAUNCHERS = {
    "LOCAL_WORLD_SIZE": "LOCAL_RANK",  # torchrun and Accelerate
    "LOCAL_SIZE": "LOCAL_RANK",  # DeepSpeed
    "HOROVOD_LOCAL_SIZE": "HOROVOD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALNRANKS": "MPI_LOCALRANKID",  # Hydra
}
RANKS = (*LAUNCHERS.values(), "SLURM_LOCALID")
# So that a converted fraction allows no less than before, after a framework has rounded it.
ROUNDED_UP = 1.00001

remembered: "dict[str, str]" = {}  # os.environ when the hook was installed


def _environment() -> "Mapping[str, str]":
    """os.environ; or an earlier one while the program has cleared that, as mock.patch.dict can."""
    for env in (os.environ, remembered):
        if VARIABLE in env or "SLURM_JOB_ID" in env:
            return env
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        return dict(entry.partition("=")[::2] for entry in os.fsdecode(file.read()).split("\0"))
    return os.environ


def current_plan() -> "Plan | None":
    return own_plan(_environment())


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


def _rocm_entries(plan: Plan) -> "list[str]":
    """Each device's entry in ROCR_VISIBLE_DEVICES, which ROCm applies first.

    HIP_VISIBLE_DEVICES, or else CUDA_VISIBLE_DEVICES, then picks among those by position or by UUID.
    """
    first = os.environ.get("ROCR_VISIBLE_DEVICES")
    second = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in (first or "").split(",") if entry]
    if not second:
        return entries or [str(ordinal) for ordinal in range(len(plan.gpus))]
    by_position = {str(position): entry for position, entry in enumerate(entries)}
    return [by_position.get(entry.strip(), entry.strip()) for entry in second.split(",")]


def share_of(plan: Plan, ordinal: int) -> Gpu:
    if plan.rocm:
        return plan.match("", "".join(_rocm_entries(plan)[ordinal : ordinal + 1]))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = str(ordinal) if visible is None else "".join(visible.split(",")[ordinal : ordinal + 1]).strip()
    # Asking for the UUID starts the driver, which a plan of one GPU does not need.
    return plan.match(driver.uuid(ordinal) if len(plan.gpus) > 1 else "", entry)


def _real_memory(plan: Plan, ordinal: int) -> int:
    """The card's size, where this process is shown a smaller one. Otherwise 0."""
    if not plan.view:
        return 0
    if driver.exported("shardguard_view"):  # the library of 0.2.0, in a process that an upgrade has overtaken
        gpu = share_of(plan, ordinal)
        return gpu.memory or driver.memory(ordinal) * gpu.total // gpu.step
    return driver.real_memory(ordinal)


def _seen_memory(plan: Plan, ordinal: int) -> int:
    """0 under ROCm: CUDA, if the node has it too, would answer for another GPU."""
    return 0 if plan.rocm else driver.memory(ordinal)


def share_with_workers(plan: Plan, ordinal: int, seen: int = 0) -> Gpu:
    """The device's share, with the card's size filled in, and with the task's workers among its `procs`."""
    share = share_of(plan, ordinal)
    memory = share.memory or _real_memory(plan, ordinal) or seen or _seen_memory(plan, ordinal)
    return share.changed(memory=memory, procs=share.procs * workers(plan, _environment()))


def _cap(plan: Plan, ordinal: int, seen: int) -> Cap:
    gpu = share_with_workers(plan, ordinal, seen)
    if gpu.is_limited:
        return Cap(1, 1, seen or _seen_memory(plan, ordinal) or None)
    cap = plan.cap(gpu)
    if not _real_memory(plan, ordinal):
        return cap
    seen = seen or driver.memory(ordinal)
    return Cap(min(int((cap.size or 0) * ROUNDED_UP), seen), seen, cap.size)


def as_seen(plan: Plan, ordinal: int, fraction: float, preallocates: bool = False) -> float:
    """A program's own fraction, which is of the real card, as one of the card that the process sees.

    One that it preallocates, and that is above the job's share, is meant as a part of whatever card it gets:
    two workers at 0.45 must still fit.
    """
    real = _real_memory(plan, ordinal)
    if not real or (preallocates and fraction > share_of(plan, ordinal).share):
        return fraction
    return fraction * ROUNDED_UP * real / driver.memory(ordinal)


def cap_of(plan: Plan, ordinal: int, memory: int = 0) -> Cap:
    """Its fraction is of the total that this process sees. That is `memory`, where the framework can tell."""
    env = _environment()
    peaks.note_use(plan.step, env)
    cap, count = _cap(plan, ordinal, memory), workers(plan, env)
    # The notice could not know of the workers. The first one corrects it.
    if count > 1 and not plan.quiet and all(env.get(name, "0") == "0" for name in RANKS):
        amount = describe(cap.size) if cap.size else f"{cap.percent} of the GPU's memory"
        line = f"{count} workers share the GPU, so each may use {amount}; --shardguard=procs=N changes that"
        tell("workers", line)
    return cap


def ordinals(plan: Plan) -> "list[int]":
    """The devices that this process sees. With one GPU in the plan, the first stands for any others."""
    if len(plan.gpus) == 1:
        return [0]
    return list(range(len(_rocm_entries(plan)) if plan.rocm else driver.count() or len(plan.gpus)))
