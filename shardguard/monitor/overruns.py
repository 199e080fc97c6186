"""What `watch` does about the jobs that are over their budgets, from poll to poll.

An overrun is logged for each GPU. A job is warned and cancelled as a whole, and cancelled only if:

1. its use on the node is over its whole budget there (`Use.far_over`), in every poll of the grace period;
2. that period began with a warning that the controller took, and that named the job's processes;
3. its record is from this very poll, and shows the same run of the job, not suspended.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ShardguardError
from ..gpus.helper import NoAnswer
from ..slurm.api import Api
from ..slurm.controller import Controller
from .charge import Charge, facts
from .poll import Snapshot
from .processes import tell_logins
from .usage import ENFORCED, GpuUse, Use

TOLD_POLICIES = (ENFORCED, "report_mode")
TELL_EVERY = 600.0  # seconds; a job that hovers at its budget would otherwise fill its own output


class Attempt(NamedTuple):
    """A requeued job keeps its id, and starts with a clean slate."""

    job: int
    restarts: int


@dataclass
class Overrun:
    """One run of a job, for as long as it is over on some GPU."""

    since: float | None = None  # the start of the grace period
    told: tuple[str, bool] | None = None  # the policy, and whether it was threatened, when it was last told
    cancelled: bool = False
    failure: str = ""  # the last one, which is not logged again


@dataclass
class Warned:
    time: float
    pids: frozenset[int]


class Overruns:
    def __init__(
        self,
        controller: Controller,
        grace: float | None,
        log: Callable[[str], None],
        announce: Callable[[dict[str, object]], None] = lambda event: None,
        admin_comment: bool = False,
    ) -> None:
        """Without a `grace` period, no job is cancelled. `announce` gets each warning and cancellation."""
        self._controller = controller
        self._grace = grace
        self._log = log
        self._announce = announce
        self._admin_comment = admin_comment
        self._logged: set[tuple[Attempt, str]] = set()  # by GPU
        self._open: dict[Attempt, Overrun] = {}
        self._warned: dict[tuple[Attempt, str, bool], Warned] = {}  # by policy, and whether it was threatened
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
        self._warned = {key: then for key, then in self._warned.items() if now - then.time < TELL_EVERY}
        runs: dict[Attempt, list[tuple[GpuUse, Use]]] = {}
        for gpu in snapshot.gpus:
            for use in gpu.jobs.values():
                runs.setdefault(Attempt(use.job.id, use.job.restarts), []).append((gpu, use))
        self._log_changes({(run, gpu.name): (gpu, use) for run, uses in runs.items() for gpu, use in uses})
        self._open = {run: self._open.get(run) or Overrun() for run, _ in sorted(self._logged)}
        for run, overrun in self._open.items():
            if any(use.over for _, use in runs[run]):
                self._pursue(run, overrun, Charge(snapshot, runs[run]), snapshot, now)
            else:  # its use is unknown
                overrun.since = None

    def _log_changes(self, uses: dict[tuple[Attempt, str], tuple[GpuUse, Use]]) -> None:
        for key in sorted(self._logged):
            if key not in uses or uses[key][1].over is False:
                self._logged.remove(key)
                self._log(f"event=ended job={key[0].job} gpu={key[1]}")
        for key, (gpu, use) in uses.items():
            if use.over and key not in self._logged:
                self._logged.add(key)
                self.seen += 1
                self._log(f"event=overrun {facts(gpu, use)}")

    def _pursue(self, run: Attempt, overrun: Overrun, charge: Charge, snapshot: Snapshot, now: float) -> None:
        use, is_measured = charge.use, not snapshot.problems.keys() - {"controller"}
        grace = self._grace if use.policy == ENFORCED and use.far_over and is_measured else None
        if not grace or use.job.suspended:
            overrun.since = None
        if use.job.suspended:  # it can neither be told nor free its memory, so its warning has lapsed
            if earlier := self._warned.get((run, use.policy, True)):
                earlier.pids = frozenset()
        elif overrun.cancelled or use.policy not in TOLD_POLICIES or self._controller_is_silent:
            pass
        elif not grace:
            if overrun.told not in ((use.policy, False), (use.policy, True)):
                if (run, use.policy, False) in self._warned or self._warn(run, overrun, charge, None, now):
                    overrun.told = use.policy, False
        elif overrun.since is None:
            if self._threaten(run, overrun, charge, grace, now):
                overrun.since, overrun.told = now, (use.policy, True)
        elif snapshot.certain and self._is_due(overrun, now):
            self._cancel(overrun, charge, grace)

    def _threaten(self, run: Attempt, overrun: Overrun, charge: Charge, grace: float, now: float) -> bool:
        """Whether the owner now has a warning that names these processes. One a grace period, at most."""
        earlier = self._warned.get((run, ENFORCED, True))
        if earlier and charge.pids <= earlier.pids:
            return True
        return (not earlier or now - earlier.time >= grace) and self._warn(run, overrun, charge, grace, now)

    def _warn(self, run: Attempt, overrun: Overrun, charge: Charge, grace: float | None, now: float) -> bool:
        outcome = f"; it will be cancelled if that lasts for {grace:g} s" if grace else ""
        outcome = outcome if charge.use.policy == ENFORCED else "; the site does not enforce that yet"
        message = charge.message(f"{charge.complaint}{outcome}; `shardguard fit SIZE` tells what to ask for")
        if not self._tell(overrun, charge, message):
            return False
        self._warned[run, charge.use.policy, bool(grace)] = Warned(now, charge.pids)
        self._announce(charge.event("warning", message, grace))
        return True

    def _cancel(self, overrun: Overrun, charge: Charge, grace: float) -> None:
        job, reason = charge.job.id, f"after {grace:g} s: {charge.complaint}"
        message = charge.message(f"cancelling {reason}")
        if not self._tell(overrun, charge, message):
            return  # it has been suspended or requeued just now, which the next poll will see
        if self._admin_comment:
            comment = f"shardguard: cancelled {reason}"
            self._request(overrun, job, lambda api: api.set_admin_comment(job, comment))
        if self._request(overrun, job, lambda api: api.cancel(job)):
            self._log(f"event=cancelled {facts(charge.gpu, charge.use)}")
            self._announce(charge.event("cancelled", message, grace))
            self.cancelled += 1
            overrun.cancelled = True

    def _tell(self, overrun: Overrun, charge: Charge, message: str) -> bool:
        job = charge.job
        is_taken = self._request(overrun, job.id, lambda api: api.notify(job.id, message))
        if is_taken:
            tell_logins(charge.processes, job.uid, message)
        return is_taken

    def _request(self, overrun: Overrun, job: int, request: Callable[[Api], None]) -> bool:
        """After one timeout, the poll's other requests wait for the next poll."""
        if self._controller_is_silent:
            return False
        try:
            self._controller.ask(request)
        except (ShardguardError, OSError) as error:
            # A refusal and a controller that is down look alike, unless it has just answered.
            self._controller_is_silent = isinstance(error, NoAnswer) or not self._controller_has_answered
            if overrun.failure != str(error):
                self._log(f"event=failed job={job} error: {error}")
            overrun.failure = str(error)
            return False
        return True
