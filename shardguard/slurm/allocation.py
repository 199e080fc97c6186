"""What a job or a task's step holds of each GPU, from the job's record, the inventory and the variables."""

from __future__ import annotations

from ..errors import ShareError
from ..inventory.device import AMD, Device
from ..plan import Gpu
from ..sizing.requests import gres_name
from . import dmem, gres
from .variables import SHARDS, StepVariables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence

    from ..settings import Settings
    from .job import Job, Step


class HeldGpu(Gpu):
    """`procs` is the step's tasks on this GPU."""

    def __init__(self, index: int, type: str, device: Device, memory: int, total: int, shards: int) -> None:
        super().__init__("", device.uuid, memory, total, shards, shards, 1)
        self.index = index  # Slurm's
        self.type = type
        self.device = device  # the inventory's entry, where that describes it


class Allocation:
    def __init__(
        self,
        step: Step | None,
        job: Job | None,
        gpus: list[HeldGpu],
        whole: bool = False,
        asked: tuple[int, int] | None = None,
    ) -> None:
        self.asked = asked  # with --shard-mem: the bytes, for each of so many processes
        self.step = step  # None for a job as a whole
        self.job = job  # None where the controller did not answer
        self.gpus = gpus  # those that the task sees, in its order; empty without shards
        self.whole = whole  # whether the step holds every shard of its GPUs
        self.slurm_enforces = bool(gpus) and all(gpu.is_limited for gpu in gpus)
        self.is_rocm = bool(gpus) and all(gpu.device.vendor == AMD for gpu in gpus)
        # A login that is given the whole job's plan counts with the batch script, which holds the same.
        self.step_name = step.name if step else "batch"

    @property
    def gres(self) -> str:
        """The name under which the job can ask for another count of shards, or "" if it has several GPUs.

        The type is the controller's. Where it lists shards without one, a job that names one gets no step.
        """
        held = list(gres.job_shards(self.job.detail).values()) if self.job else []
        return gres_name(held[0].type) if len(held) == 1 else ""


def memory_of(device: Device, gpu_type: str, settings: Settings) -> int:
    """gpu_memory= can lower a known size, never raise it. Its size for every GPU is not a MIG instance's."""
    given = settings.gpu_memory.types.get(gpu_type.lower(), 0 if device.mig else settings.gpu_memory.every)
    return min(given, device.memory) or given or device.memory


def held_gpu(index: int, held: gres.Shards | None, devices: Sequence[Device], settings: Settings) -> HeldGpu:
    """What a job holds of one GPU. Without the job's record: all of it, until the step says less."""
    device = Device(held.total, held.type) if held else Device(0)
    # Where the controller's count differs, the inventory describes another layout.
    if index < len(devices) and device.shards in (0, devices[index].shards):
        device = devices[index]
    gpu_type = device.type or (held.type if held else "")
    total = settings.shards_per_gpu.get(gpu_type) or device.shards
    if not total:
        raise ShareError(
            f"cannot tell how many shards GPU {index} has: the node's inventory does not list it; "
            "restart slurmd, or set shards_per_gpu="
        )
    memory = memory_of(device, gpu_type, settings)
    return HeldGpu(index, gpu_type, device, memory, total, min(held.held, total) if held else total)


def _surrounded(gpus: list[HeldGpu], job: Job | None, vendor: str, regions: Sequence[str]) -> list[HeldGpu]:
    """A GPU whose PCI address is unknown counts as limited only if all of the job's are.

    The region of a card in MIG mode is all of its instances', so its limit says nothing of a share of one.
    """
    count = len(gres.job_shards(job.detail) if job and regions else gpus)
    surrounded = []
    for gpu in gpus:
        device, pci = gpu.device, gpu.device.pci
        is_named = any(dmem.is_of(region, pci) for region in regions) if pci else len(regions) >= count
        if vendor and not device.vendor:
            device = Device(**{**vars(device), "vendor": vendor})
        surrounded.append(gpu.changed(device=device, is_limited=is_named and not device.mig))
    return surrounded


def of_job(
    job: Job, devices: Sequence[Device], settings: Settings, vendor: str = "", limited: Sequence[str] = ()
) -> Allocation:
    """All that the job holds on the node. `vendor` and `limited` are as for `resolve`."""
    held = gres.job_shards(job.detail)
    if held and job.resized:
        raise ShareError(f"job {job.id} was resized, after which Slurm does not say which GPUs it holds")
    gpus = [held_gpu(index, held[index], devices, settings) for index in sorted(held)]
    is_whole = bool(held) and all(gpu.job == gpu.total for gpu in gpus)
    return Allocation(None, job, _surrounded(gpus, job, vendor, limited), is_whole)


def _task_gpus(
    variables: StepVariables,
    held: Mapping[int, gres.Shards],
    devices: Sequence[Device],
    is_all_of_the_job: bool,
    can_open: Callable[[str], bool],
) -> tuple[list[int], int]:
    """The indices of the task's GPUs, and how many GPUs its step has. Without a record, `held` is empty."""
    candidates = sorted(held) or [index for index, device in enumerate(devices) if device.shards]
    # With neither a record nor an inventory the GPU is unknown, but shards_per_gpu= may give the share.
    possible, named = candidates if held or devices else range(gres.MOST_GPUS), variables.indices
    if not named or len(set(named)) < len(named) or not all(index in possible for index in named):
        named = candidates if held or devices else [0]  # as under --gpu-bind=closest, which names none
    count = len(held) if is_all_of_the_job else max(variables.gpu_count, len(named))
    # Under ConstrainDevices, Slurm numbers a bound task's GPUs from 0, whichever they are.
    if variables.shards_per_task and count > len(named) and candidates and max(candidates) < len(devices):
        reachable = [index for index in candidates if can_open(devices[index].file)]
        if len(reachable) == len(named):
            named = reachable
    return named, count


def _named(gpus: list[HeldGpu], env: Mapping[str, str]) -> list[HeldGpu]:
    """Slurm sets one of the two variables, or both to the same, as gres.conf's flags say."""
    cuda, rocr = (env.get(name, "").split(",") for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"))
    is_rocm = all(gpu.device.vendor == AMD for gpu in gpus) or not any(cuda)
    entries = rocr if is_rocm and any(rocr) else cuda
    if len(entries) != len(gpus):
        return gpus

    def is_plain(entry: str) -> bool:
        return len(entry) < 100 and entry.isascii() and entry.replace("-", "").replace("/", "").isalnum()

    return [gpu.changed(id=entry if is_plain(entry) else "") for gpu, entry in zip(gpus, entries)]


def resolve(
    step: Step,
    env: Mapping[str, str],
    job: Job | None,
    devices: Sequence[Device],
    settings: Settings,
    can_open: Callable[[str], bool] = lambda path: True,
    vendor: str = "",
    limited: Sequence[str] | None = None,
) -> Allocation:
    """What one task holds. `env` is its own, and `can_open` tells whether it may open a device file.

    `vendor` stands in for a GPU's unknown one. `limited` has the job's `dmem.limited_regions`, where known.
    """
    variables = StepVariables(step, env)
    held = gres.job_shards(job.detail) if job else {}
    if SHARDS not in env or not (held if job else variables.shards):
        return Allocation(step, job, [])
    if job and job.resized:
        held = {}  # the step's own variables are still right
    job_shards = sum(shards.held for shards in held.values())
    shards, per_task = variables.shards or job_shards, variables.shards_per_task
    is_all_of_the_job = bool(held) and shards >= job_shards
    indices, gpu_count = _task_gpus(variables, held, devices, is_all_of_the_job, can_open)
    gpus = []
    for index in indices:
        gpu = held_gpu(index, held.get(index), devices, settings)
        # Slurm does not say how a part of a job's shards is split over several GPUs.
        own, procs = min(shards, gpu.job), -(-step.tasks // gpu_count)
        of_the_job = gpu.job if held and not step.is_whole_job else own  # no larger than what is known
        if per_task and gpu_count > 1:
            if not is_all_of_the_job and len(indices) == 1 and own > per_task:
                own -= own % per_task
            procs = min(-(-own // per_task), step.tasks)
        gpus.append(gpu.changed(job=of_the_job, step=own, procs=procs))
    gpus = _surrounded(gpus, job, vendor, variables.limited if limited is None else limited)
    if job and is_all_of_the_job:
        is_whole = of_job(job, devices, settings).whole
    else:
        is_whole = len(gpus) == gpu_count and shards >= sum(gpu.total for gpu in gpus)
        is_whole = is_whole and all(gpu.step == gpu.total for gpu in gpus)
    return Allocation(step, job, _named(gpus, env), is_whole, variables.asked)
