"""One poll's facts, joined: each job's use of each GPU, against its budget. Pure."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from .. import budget
from ..errors import ShareError
from ..gpus.card import Card, Reading, why_unmonitored, with_card
from ..inventory.device import Device
from ..option import Request, parse
from ..settings import Settings
from ..slurm import allocation
from ..slurm.job import Job

ENFORCED = "enforced"
UNKNOWN = "unknown"  # its share or its opt-out cannot be read
ACTED_ON = (ENFORCED, "report_mode")  # the policies under which a job is told of an overrun


def total(sizes: Collection[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


class Use:
    """One job on one GPU."""

    def __init__(self, job: Job, gpu: GpuUse, policy: str, budget: int | None, tolerance: int) -> None:
        self.job, self.gpu, self.tolerance = job, gpu, tolerance
        self.policy = policy  # ENFORCED, UNKNOWN or a key of budget.REASONS
        self.budget = budget  # 0 on a GPU that a shard job does not hold
        self.shards, self.has_driver_layer = 0, True
        self.pids: dict[int, int | None] = {}  # with what each holds

    @property
    def used(self) -> int | None:
        return None if self.gpu.processes is None else total(self.pids.values())

    @property
    def busy(self) -> float | None:
        """The fraction of the GPU's recent time that went to the job."""
        listed = self.gpu.card.busy if self.gpu.card else None
        return None if listed is None else min(sum(listed.get(pid, 0) for pid in self.pids), 100) / 100

    @property
    def over(self) -> bool | None:
        used = self.used
        return None if used is None or self.budget is None else used > self.budget + self.tolerance

    def as_json(self) -> dict[str, object]:
        job = {key: getattr(self.job, key) for key in ("id", "user", "uid", "name", "account", "partition")}
        sizes = {"shards": self.shards, "used_bytes": self.used, "budget_bytes": self.budget}
        state = {"busy_fraction": self.busy, "over": self.over, "policy": self.policy}
        return {**job, **sizes, **state, "pids": sorted(self.pids)}


class GpuUse:
    def __init__(
        self, index: int | None, device: Device, card: Card | None, problem: str, settings: Settings
    ) -> None:
        """`index` is Slurm's, and None for a card that Slurm does not know."""
        self.index, self.card, self.device = index, card, with_card(device, card)
        self.uuid, self.type = self.device.uuid, device.type
        self.shards = device.shards and (settings.shards_per_gpu.get(device.type) or device.shards)
        given = 0 if index is None else allocation.memory_of(self.device, device.type, settings)
        self.memory = self.device.memory or given or None
        self.processes = card.processes if card else None
        self.used = None if self.processes is None else total(self.processes.values())
        self.problem = problem  # why its processes are unknown
        self.name = str(index)
        if card and index is None:
            self.name = card.uuid or f"{card.vendor}-{card.pci if card.minor is None else card.minor}"
        self.jobs: dict[int, Use] = {}
        self.strays: dict[int, int | None] = {}  # the processes of no known job

    @property
    def free(self) -> int | None:
        return max(self.memory - self.used, 0) if self.memory and self.used is not None else None

    def as_json(self) -> dict[str, object]:
        return {
            "index": self.index,
            "uuid": self.uuid or None,
            "type": self.type,
            "shards": self.shards,
            "memory_bytes": self.memory,
            "used_bytes": self.used,
            "problem": self.problem or None,
            "jobs": [use.as_json() for _, use in sorted(self.jobs.items())],
            "unattributed": [{"pid": pid, "used_bytes": used} for pid, used in sorted(self.strays.items())],
        }


def _gpus(devices: Sequence[Device], reading: Reading | None, settings: Settings) -> list[GpuUse]:
    """Slurm's GPUs in its order, and then the cards that only a driver knows."""
    gpus = []
    for index, device in enumerate(devices):
        card = reading.card_of(device) if reading else None
        gpus.append(GpuUse(index, device, card, why_unmonitored(device, reading), settings))
    for card in reading.cards if reading else ():
        if (card.uuid or not card.mig) and not any(card is gpu.card for gpu in gpus):
            gpus.append(GpuUse(None, Device(0), card, card.problem, settings))
    return gpus


def _policy(
    held: allocation.Allocation, settings: Settings, options: Mapping[str, str] | None
) -> tuple[str, bool]:
    """With whether it has the driver layer. Any step opts the job out, and only its first volunteers it."""
    by_step = {step: parse(value) or Request() for step, value in (options or {}).items()}
    first = ["batch"] if held.job and held.job.has_script else ["interactive", "0"]
    request = Request(
        off=any(own.off for own in by_step.values()),
        on=any(own.on for step, own in by_step.items() if step in first),
        layers=max((own.layers for own in by_step.values()), default=()),
    )
    decision = budget.judge(held, settings, request)
    policy = decision.reason or (UNKNOWN if options is None and settings.allow_off else ENFORCED)
    return policy, "driver" in decision.layers


def account(
    devices: Sequence[Device],
    reading: Reading | None,
    jobs: Mapping[int, Job],
    job_of: Mapping[int, int],
    options: Callable[[int], Mapping[str, str] | None],
    settings: Settings,
    tolerance: int = 0,
) -> list[GpuUse]:
    """`job_of` gives a process's job id, and `options` the `--shardguard` of a job's steps."""
    gpus = _gpus(devices, reading, settings)
    devices = [gpu.device for gpu in gpus if gpu.index is not None]  # with what their drivers say now
    elsewhere: dict[int, tuple[str, int | None]] = {}  # a job's policy and budget on the others' GPUs
    by_detail: dict[str, allocation.Allocation] = {}  # most jobs hold the same as some other
    for job in jobs.values():
        try:
            if job.detail not in by_detail or job.resized:
                by_detail[job.detail] = allocation.of_job(job, devices, settings)
        except ShareError:
            elsewhere[job.id] = UNKNOWN, None
            continue
        held = allocation.Allocation(None, job, by_detail[job.detail].gpus, by_detail[job.detail].whole)
        (policy, has_driver), matched = _policy(held, settings, options(job.id)), 0
        for own in held.gpus:
            if own.index < len(devices):
                gpu = gpus[own.index]
                is_agreed = own.device is gpu.device  # by the inventory and the controller
                size = own.job_budget if is_agreed or not gpu.uuid else 0
                gpu.jobs[job.id] = use = Use(job, gpu, policy, size or None, tolerance)
                use.shards, use.has_driver_layer = own.job, has_driver
                matched += is_agreed and bool(gpu.uuid or (gpu.card and not gpu.device.mig))
        # Where those two disagree, or a card is missing, any card could be the job's own.
        elsewhere[job.id] = policy, 0 if held.gpus and matched == len(held.gpus) else None

    for gpu in gpus:
        for pid, used in (gpu.processes or {}).items():
            if (job_id := job_of.get(pid, 0)) in jobs:
                use = gpu.jobs.setdefault(job_id, Use(jobs[job_id], gpu, *elsewhere[job_id], tolerance))
                use.pids[pid] = used
            else:
                gpu.strays[pid] = used
    return gpus
