"""What one task's step holds of each GPU, from the job's record, the step's variables and the inventory."""

from __future__ import annotations

from ..errors import ShareError
from ..gpus.device import Device
from ..plan import Gpu
from ..sizes import is_count
from . import gres

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ..settings import Settings
    from .job import Job, Step

SHARDS = "SLURM_SHARDS_ON_NODE"  # the step's total on this node, never one task's
SLURM_LIMIT = "SLURM_SHARD_MEM_PER_GPU"


class HeldGpu(Gpu):
    """`procs` is the step's tasks on this GPU."""

    index = 0  # Slurm's
    type = ""


class Allocation:
    def __init__(self, step: Step, job: Job | None, gpus: list[HeldGpu]) -> None:
        self.step = step
        self.job = job  # None where the controller did not answer
        self.gpus = gpus  # those that the task sees, in its order; empty without shards
        self.whole = False  # whether the step holds every shard of its GPUs
        self.slurm_enforces = False


def _number(text: str | None) -> int:
    return int(text) if text and is_count(text) else 0


def _device(index: int, held: gres.Shards | None, devices: Sequence[Device]) -> Device:
    """The inventory's entry, unless the controller's count shows that it describes another layout."""
    if index < len(devices) and (not held or held.total in (0, devices[index].shards)):
        return devices[index]
    return Device(held.total, held.type) if held else Device(0)


def held_gpu(index: int, held: gres.Shards | None, devices: Sequence[Device], settings: Settings) -> HeldGpu:
    """What a job holds of one GPU. Without the job's record, it is taken to hold all of it."""
    device = _device(index, held, devices)
    gpu_type = device.type or (held.type if held else "")
    total = settings.shards_per_gpu.get(gpu_type) or device.shards
    if not total:
        raise ShareError(
            f"cannot tell how many shards GPU {index} has: the node's inventory does not list it; "
            "restart slurmd, or set shards_per_gpu="
        )
    # A size given for every GPU is that of a card, never of a MIG instance.
    given = settings.gpu_memory.types.get(gpu_type.lower()) or (not device.mig and settings.gpu_memory.every)
    shards = min(held.held, total) if held else total
    gpu = HeldGpu("", device.uuid, given or device.memory, total, shards, shards, 1)
    gpu.index, gpu.type = index, gpu_type
    return gpu


def _visible(step: Step, env: Mapping[str, str], candidates: list[int]) -> list[int]:
    """The task's GPUs. The other of Slurm's two variables may be left over from an outer step."""
    text = env.get("SLURM_JOB_GPUS" if step.is_whole_job else "SLURM_STEP_GPUS", "")
    named = text.split(",", gres.MOST_GPUS)
    if all(map(is_count, named)) and len(set(map(int, named)) & set(candidates)) == len(named):
        return list(map(int, named))
    return candidates  # as under --gpu-bind=closest, which sets neither


def _name_gpus(gpus: list[HeldGpu], env: Mapping[str, str]) -> None:
    ids = env.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(ids) == len(gpus):
        for gpu, id in zip(gpus, ids):
            plain = len(id) < 100 and id.isascii() and id.replace("-", "").replace("/", "").isalnum()
            gpu.id = id if plain else ""


def resolve(
    step: Step,
    env: Mapping[str, str],
    job: Job | None,
    devices: Sequence[Device],
    settings: Settings,
    can_open: Callable[[str], bool] = lambda path: True,
) -> Allocation:
    """`env` is the task's own, and `can_open` tells whether the task may open a device file."""
    held = gres.job_shards(job.detail) if job else {}
    if SHARDS not in env or not (held if job else _number(env[SHARDS])):
        return Allocation(step, job, [])
    job_total = sum(shards.held for shards in held.values())
    step_total = _number(env[SHARDS]) or job_total
    if job:
        candidates = sorted(held)
    elif devices:
        candidates = [index for index, device in enumerate(devices) if device.shards]
    else:  # shards_per_gpu= may still give the share
        candidates = list(range(gres.MOST_GPUS))
    indices = _visible(step, env, candidates)
    if len(indices) == gres.MOST_GPUS:
        indices = [0]

    all_of_the_job = bool(job) and step_total >= job_total
    step_gpus = len(held) if all_of_the_job else max(_number(env.get("SLURM_GPUS_ON_NODE")), len(indices))
    per_task = 0 if step.is_whole_job else gres.shards_per_task(env.get("SLURMD_TRES_BIND", ""))
    if per_task and step_gpus > len(indices) and max(candidates) < len(devices):
        # Under ConstrainDevices, Slurm numbers each bound task's GPUs from 0, whichever they are.
        reachable = [index for index in candidates if can_open(devices[index].file)]
        indices = reachable if len(reachable) == len(indices) else indices

    gpus = [held_gpu(index, held.get(index), devices, settings) for index in indices]
    _name_gpus(gpus, env)
    for gpu in gpus:
        # Slurm does not say how a part of a job's shards is split over several GPUs.
        gpu.step = min(step_total, gpu.job)
        if step.is_whole_job:
            gpu.job = gpu.step
        if step_gpus == 1:
            gpu.procs = step.tasks
        elif per_task:
            if not all_of_the_job and len(gpus) == 1 and gpu.step > per_task:
                gpu.step -= gpu.step % per_task
            gpu.procs = min(-(-gpu.step // per_task), step.tasks)
        else:
            gpu.procs = -(-step.tasks // step_gpus)

    allocation = Allocation(step, job, gpus)
    own = [held_gpu(index, held[index], devices, settings) for index in held] if all_of_the_job else gpus
    allocation.whole = len(own) == step_gpus and all(gpu.step == gpu.total for gpu in own)
    allocation.whole &= step_total >= sum(gpu.total for gpu in own)
    allocation.slurm_enforces = bool(env.get(SLURM_LIMIT))
    return allocation
