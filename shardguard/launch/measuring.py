"""A job's figures, from its ledger and the agent's readings together. It runs as the job's user."""

from __future__ import annotations

from .. import budget
from ..errors import ShardguardError
from ..inventory import devices, inventory
from ..plan import MIB
from ..settings import Settings
from ..slurm import allocation
from ..state import ledger
from ..state.account import Account

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..slurm.job import Job
    from ..state.readings import Readings
    from .facts import Facts

SLACK = 64 * MIB  # by which a reading may pass the ledger's peak; any context is larger
FLAGS = {
    "partial_step": ledger.PARTIAL_STEP,
    "sized_itself": ledger.SIZED_ITSELF,
    "crowded_out": ledger.CROWDED_OUT,
}


def _decide(facts: Facts, job: Job | None) -> tuple[str, bool]:
    """The job's policy, and whether the driver layer should have counted it."""
    try:
        settings = Settings(facts.words)
        known = inventory.load(settings.state_dir, facts.node, facts.daemon_uid)
        if not (job and known):
            return "unknown", True
        held = allocation.of_job(job, known.devices, settings, devices.likely_vendor())
    except ShardguardError:
        return "unknown", True
    decision = budget.decide(held, settings, facts.request)
    return decision.reason or "enforced", not decision.reason and "driver" in decision.layers


def measure(facts: Facts, job: Job | None, data: bytes, seen: Readings, is_unguarded: bool) -> Account:
    """The ledger alone is exact while no program ran without the library, and no reading shows more."""
    counted, tally = ledger.summaries(data), ledger.Tally(data)
    policy, is_countable = ("enforced", True) if counted else _decide(facts, job)
    parts = [*counted, *seen.gpus.values()]
    peak = max((part.peak for part in parts), default=0)
    is_sampled = peak > max((part.peak + SLACK for part in counted), default=0)
    has_missed = is_unguarded or is_sampled or (bool(data) and not tally.is_complete)
    refused = [part for part in counted if part.flags & ledger.RAN_OUT]

    doubts = {name for name, flag in FLAGS.items() if any(part.flags & flag for part in counted)}
    if ledger.is_damaged(data):
        doubts.add("lost")
    elif has_missed and is_countable:
        doubts.add("uncounted")
    if not seen.suffice(alone=not counted and has_missed):
        doubts.add("unread")
    if tally.unfinished:
        doubts.add("unfinished")
    shared = max((part.process_peak for part in parts if part.gpu.procs > 1), default=0)
    own = [part for part in refused or parts if part.gpu.job]
    gpu = max(own, key=lambda part: part.peak).gpu if own else Account().gpu.changed(total=0)
    return Account(
        shards=gpu.job,
        total=gpu.total,
        memory=gpu.memory,
        policy=policy,
        used="yes" if peak or refused else "unknown" if doubts else "no",
        peak=peak,
        shared_peak=shared if has_missed else min(tally.shared_peak or shared, shared),
        procs=max((part.gpu.procs for part in parts), default=0),
        sampled=is_sampled,
        refused=bool(refused),
        stopped=bool(refused and tally.stuck),
        need=tally.need if refused else 0,
        doubts=frozenset(doubts),
    )
