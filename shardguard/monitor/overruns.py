"""What `watch` does about the jobs that are over their budgets, from poll to poll."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import ShardguardError
from ..gpus.helper import NoAnswer
from ..node.controller import Controller
from ..plan import MIB
from ..text import word
from .poll import Snapshot
from .usage import ENFORCED, GpuUse, Use

TOLD_POLICIES = (ENFORCED, "report_mode")
TELL_EVERY = 600.0  # seconds; a job that hovers at its budget would otherwise fill its own output


@dataclass
class Overrun:
    since: float | None = None  # the start of the grace period: over and enforced, in every poll since
    untold: bool = True
    cancelled: bool = False


def _mib(size: int | None) -> int:
    return -(-(size or 0) // MIB)


def _facts(gpu: GpuUse, use: Use) -> str:
    job = use.job
    return (
        f"job={job.id} user={word(job.user)} name={word(job.name)} gpu={gpu.name} "
        f"used={_mib(use.used)}M budget={(use.budget or 0) // MIB}M policy={use.policy}"
    )


def _complaint(node: str, gpu: GpuUse, use: Use) -> str:
    start = f"job {use.job.id} uses {_mib(use.used)} MiB of GPU {gpu.name} on {word(node)}"
    if not use.budget:
        return f"{start}, of which it holds no shard; keep CUDA_VISIBLE_DEVICES as Slurm set it"
    return f"{start}, over its budget of {use.budget // MIB} MiB ({use.shards} of {gpu.shards} shards)"


class Overruns:
    def __init__(self, controller: Controller, grace: float | None, log: Callable[[str], None]) -> None:
        """Without a `grace` period, no job is cancelled."""
        self._controller = controller
        self._grace = grace
        self._log = log
        self._open: dict[tuple[int, str], Overrun] = {}  # by job and GPU
        self._told: dict[tuple[int, str, bool], float] = {}  # by job, policy, and whether far over
        self._controller_is_silent = False
        self._controller_has_answered = False  # in this very poll
        self.seen = 0
        self.cancelled = 0

    def _is_due(self, overrun: Overrun, now: float) -> bool:
        if self._grace is None or overrun.since is None or overrun.cancelled:
            return False
        return now - overrun.since >= self._grace

    def any_due(self, now: float) -> bool:
        """Whether the next poll may cancel a job, for which it needs the controller's present word."""
        return any(self._is_due(overrun, now) for overrun in self._open.values())

    def update(self, snapshot: Snapshot, now: float) -> None:
        self._controller_is_silent = "controller" in snapshot.problems
        self._controller_has_answered = snapshot.certain
        self._told = {key: then for key, then in self._told.items() if now - then < TELL_EVERY}
        uses = {(job, gpu.name): (gpu, use) for gpu in snapshot.gpus for job, use in gpu.jobs.items()}
        for key in list(self._open):
            if key not in uses or uses[key][1].over is False:
                del self._open[key]
                self._log(f"event=ended job={key[0]} gpu={key[1]}")
            elif uses[key][1].over is None:
                self._open[key].since = None
        for key, (gpu, use) in uses.items():
            if use.over:
                if key not in self._open:
                    self._open[key] = Overrun()
                    self.seen += 1
                    self._log(f"event=overrun {_facts(gpu, use)}")
                self._pursue(self._open[key], snapshot, gpu, use, now)

    def _pursue(self, overrun: Overrun, snapshot: Snapshot, gpu: GpuUse, use: Use, now: float) -> None:
        if use.policy != ENFORCED or not use.far_over or snapshot.problems.keys() - {"controller"}:
            overrun.since = None
        elif overrun.since is None:
            overrun.since, overrun.untold = now, True
        if overrun.untold and use.policy in TOLD_POLICIES and not self._controller_is_silent:
            self._warn(overrun, _complaint(snapshot.node, gpu, use), use, now)
        elif snapshot.certain and self._is_due(overrun, now):
            self._cancel(_complaint(snapshot.node, gpu, use), gpu, use)

    def _warn(self, overrun: Overrun, complaint: str, use: Use, now: float) -> None:
        news = use.job.id, use.policy, use.far_over
        if news not in self._told:
            threat = f"; it will be cancelled if that lasts for {self._grace:g} s" if self._grace else ""
            outcome = threat if use.far_over else ""
            outcome = outcome if use.policy == ENFORCED else "; the site does not enforce that yet"
            self._tell(use.job.id, f"{complaint}{outcome}; `shardguard fit SIZE` tells what to ask for")
            if self._controller_is_silent:
                return
            self._told[news] = now
        overrun.untold = False
        if overrun.since is not None:
            overrun.since = now  # the grace period is the owner's, so it starts with the warning

    def _cancel(self, complaint: str, gpu: GpuUse, use: Use) -> None:
        job = use.job.id
        self._tell(job, f"cancelling after {self._grace:g} s: {complaint}")
        if self._request(job, lambda: self._controller.cancel(job)):
            self._log(f"event=cancelled {_facts(gpu, use)}")
            self.cancelled += 1
            for (other, _), overrun in self._open.items():
                overrun.cancelled |= other == job

    def _tell(self, job: int, message: str) -> None:
        self._request(job, lambda: self._controller.notify(job, f"shardguard: {message}"))

    def _request(self, job: int, request: Callable[[], None]) -> bool:
        """After one timeout, the poll's other requests wait for the next poll."""
        if self._controller_is_silent:
            return False
        try:
            request()
        except (ShardguardError, OSError) as error:
            # A refusal and a controller that is down look alike, unless it has just answered.
            self._controller_is_silent = isinstance(error, NoAnswer) or not self._controller_has_answered
            self._log(f"event=failed job={job} error: {error}")
            return False
        return True
