"""One poll's facts, joined: each job's use of each GPU, against its budget. Pure."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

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

# A process that obeys its cap still passes its part where its CUDA context is larger than the headroom.
CONTEXT_EXCESS = 256 << 20
MOST_EXCUSED = 8  # processes


@dataclass
class Use:
    """One job on one GPU."""

    job: Job
    policy: str  # ENFORCED, UNKNOWN or a key of budget.REASONS
    shards: int = 0
    budget: int | None = None  # 0 on a GPU that a shard job does not hold
    used: int | None = 0
    pids: dict[int, int | None] = field(default_factory=dict)  # with what each holds
    over: bool | None = None  # None where the use or the budget is unknown
    far_over: bool = False  # whether the job is over its whole budget on the node; see `_judge_on_node`


@dataclass
class GpuUse:
    index: int | None  # Slurm's; None for a card that Slurm does not know
    uuid: str
    type: str
    shards: int
    memory: int | None
    problem: str  # why its processes are unknown
    jobs: dict[int, Use] = field(default_factory=dict)
    strays: dict[int, int | None] = field(default_factory=dict)  # the processes of no known job
    used: int | None = None
    label: str = ""  # of a card that Slurm does not know: its UUID, if it has one

    @property
    def name(self) -> str:
        return self.label if self.index is None else str(self.index)


def _gpus(
    devices: Sequence[Device], reading: Reading | None, settings: Settings
) -> tuple[list[Device], list[tuple[GpuUse, Card | None]]]:
    """The devices with what their drivers say of them now, and every GPU that Slurm or a driver knows."""
    known, gpus = [], []
    for index, device in enumerate(devices):
        card = reading.card_of(device) if reading else None
        known.append(now := with_card(device, card))
        shards = device.shards and (settings.shards_per_gpu.get(device.type) or device.shards)
        problem = why_unmonitored(device, reading)
        memory = now.memory or allocation.given_memory(now, device.type, settings)
        gpus.append((GpuUse(index, now.uuid, device.type, shards, memory or None, problem), card))
    taken = {id(card) for _, card in gpus}
    for card in reading.cards if reading else ():
        if id(card) not in taken and (card.uuid or not card.mig):
            label = card.uuid or f"{card.vendor}-{card.pci if card.minor is None else card.minor}"
            gpus.append(
                (GpuUse(None, card.uuid, "", 0, card.memory or None, card.problem, label=label), card)
            )
    return known, gpus


def _policy(held: allocation.Allocation, settings: Settings, options: Mapping[str, str] | None) -> str:
    """While any of its steps on the node has opted out, the job has."""
    reason = budget.decide(
        held, settings, Request(off=any(r and r.off for r in map(parse, (options or {}).values())))
    ).reason
    return reason or (UNKNOWN if options is None and settings.allow_off else ENFORCED)


def _judge_on_node(uses: Sequence[Use], tolerance: int) -> None:
    """One job's uses count together, since Slurm's index can lead an obedient job to another card.

    An unknown use counts as 0, and an unknown budget as enough.
    """
    whole_budget = total([use.budget for use in uses])
    excused = sum(CONTEXT_EXCESS * min(len(use.pids), MOST_EXCUSED) + tolerance for use in uses if use.pids)
    far_over = whole_budget is not None and sum(use.used or 0 for use in uses) > whole_budget + excused
    for use in uses:
        use.far_over = far_over


def account(
    devices: Sequence[Device],
    reading: Reading | None,
    jobs: Mapping[int, Job],
    job_of: Mapping[int, int],
    options: Callable[[int], Mapping[str, str] | None],
    settings: Settings,
    tolerance: int = 0,
) -> list[GpuUse]:
    """`job_of` gives a process's job id, and `options` root's record of a job's steps."""
    devices, gpus = _gpus(devices, reading, settings)
    # A job's policy and budget on the GPUs that it does not hold.
    elsewhere: dict[int, tuple[str, int | None]] = {}
    by_detail: dict[str, allocation.Allocation] = {}  # most jobs hold the same as some other
    for job in jobs.values():
        try:
            if job.detail not in by_detail or job.resized:
                by_detail[job.detail] = allocation.of_job(job, devices, settings)
        except ShareError:
            elsewhere[job.id] = UNKNOWN, None
            continue
        held = allocation.Allocation(None, job, by_detail[job.detail].gpus, by_detail[job.detail].whole)
        policy = _policy(held, settings, options(job.id))
        # Where the inventory and the controller disagree, or a card is missing, any could be the job's own.
        agreed = [gpu for gpu in held.gpus if gpu.index < len(devices) and gpu.device is devices[gpu.index]]
        matched = [gpu for gpu in agreed if gpu.uuid or (gpus[gpu.index][1] and not gpu.device.mig)]
        elsewhere[job.id] = policy, 0 if held.gpus and len(matched) == len(held.gpus) else None
        for gpu in held.gpus:
            if gpu.index < len(devices):
                size = gpu.job_budget if gpu in agreed or not devices[gpu.index].uuid else 0
                gpus[gpu.index][0].jobs[job.id] = Use(job, policy, gpu.job, size or None)

    for use, card in gpus:
        processes = card.processes if card else None
        for pid, used in (processes or {}).items():
            job_id = job_of.get(pid, 0)
            if job_id not in jobs:
                use.strays[pid] = used
                continue
            if job_id not in use.jobs:
                use.jobs[job_id] = Use(jobs[job_id], elsewhere[job_id][0], budget=elsewhere[job_id][1])
            own = use.jobs[job_id]
            own.pids[pid] = used
            own.used = None if used is None or own.used is None else own.used + used
        use.used = None if processes is None else total(list(processes.values()))
        for own in use.jobs.values():
            own.used = None if processes is None else own.used
            if own.used is not None and own.budget is not None:
                own.over = own.used > own.budget + tolerance
    on_node: dict[int, list[Use]] = {}
    for use, _ in gpus:
        for own in use.jobs.values():
            on_node.setdefault(own.job.id, []).append(own)
    for uses in on_node.values():
        _judge_on_node(uses, tolerance)
    return [use for use, _ in gpus]


def total(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))
