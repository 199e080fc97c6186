"""What the monitor does about the jobs that are over their budgets, from poll to poll.

An overrun is logged for each GPU. A job is warned and cancelled as a whole, and cancelled only if:

1. its use on the node is over its whole budget there, in every poll of the grace period;
2. that period began with a warning that the controller took, and that named the job's processes;
3. its record is from this very poll, and shows the same run of the job, not suspended.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..errors import ShardguardError
from ..gpus.helper import NoAnswer
from ..slurm.controller import Controller
from ..state import marks
from .charge import Charge, facts
from .poll import Snapshot
from .usage import ACTED_ON, ENFORCED, Use

TELL_EVERY = 600.0  # seconds; a job that hovers at its budget would otherwise fill its own output
THREAT = "threat"  # the kind of a warning that announces a cancellation; another's kind is the job's policy
LOGGED = "logged"  # stands for the log's lines about its processes

Attempt = tuple[int, int]  # a job's id and restarts: a requeued job starts with a clean slate


class Overrun:
    """One run of a job, for as long as it is over on some GPU."""

    gpus: frozenset[str] = frozenset()  # those that it was logged for
    due: float | None = None  # the end of the grace period
    told: str = ""  # its policy when it was last warned
    is_explained: bool = False
    cancelled: bool = False
    failure: str = ""  # the last one, which is not logged again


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
        self._controller, self._grace, self._admin_comment = controller, grace, admin_comment
        self._log, self._announce = log, announce
        self._open: dict[Attempt, Overrun] = {}
        # The recent warnings by kind, each with its time and the processes that it named.
        self._warned: dict[tuple[Attempt, str], tuple[float, frozenset[int]]] = {}
        self._controller_is_silent = False
        self.seen = 0
        self.cancelled = 0

    def any_open(self) -> bool:
        return bool(self._open)

    def any_due(self, now: float) -> bool:
        """Whether the next poll may cancel a job, for which it needs the controller's present word."""
        return any(overrun.due and overrun.due <= now for overrun in self._open.values())

    def update(self, snapshot: Snapshot, now: float) -> None:
        self._controller_is_silent = "controller" in snapshot.problems
        self._warned = {key: then for key, then in self._warned.items() if now - then[0] < TELL_EVERY}
        runs: dict[Attempt, list[Use]] = {run: [] for run in self._open}
        runs.update({(job.id, job.restarts): uses for job, uses in snapshot.by_job().items()})
        for run, uses in runs.items():
            overrun = self._open.pop(run, None) or Overrun()
            self._log_changes(run[0], overrun, uses)
            if overrun.gpus:
                self._open[run] = overrun
            if any(use.over for use in uses):
                charge = Charge(snapshot, uses)
                if not overrun.is_explained and (run, LOGGED) not in self._warned:
                    self._warned[run, LOGGED] = now, charge.pids
                    for line in charge.log_lines():
                        self._log(line)
                overrun.is_explained = True
                with self._requests(overrun, charge):
                    self._pursue(run, overrun, charge, now)
            else:  # its use may only be unknown
                overrun.due = None

    def _log_changes(self, job_id: int, overrun: Overrun, uses: list[Use]) -> None:
        for gpu in sorted(overrun.gpus - {use.gpu.name for use in uses if use.over is not False}):
            overrun.gpus -= {gpu}
            self._log(f"event=ended job={job_id} gpu={gpu}")
        for use in uses:
            if use.over and use.gpu.name not in overrun.gpus:
                overrun.gpus |= {use.gpu.name}
                self.seen += 1
                self._log(f"event=overrun {facts(use)}")

    @contextlib.contextmanager
    def _requests(self, overrun: Overrun, charge: Charge) -> Iterator[None]:
        """A failure ends the block. After one timeout, the poll's other requests wait for the next poll."""
        try:
            yield
        except (ShardguardError, OSError) as error:
            # A refusal and a controller that is down look alike, unless it has just answered.
            self._controller_is_silent = isinstance(error, NoAnswer) or not charge.snapshot.certain
            if overrun.failure != str(error):
                self._log(f"event=failed job={charge.job.id} error: {error}")
            overrun.failure = str(error)

    def _pursue(self, run: Attempt, overrun: Overrun, charge: Charge, now: float) -> None:
        policy, is_measured = charge.use.policy, not charge.snapshot.problems.keys() - {"controller"}
        grace = self._grace if policy == ENFORCED and is_measured and charge.is_over_on_node() else None
        threatened, named = self._warned.get((run, THREAT), (float("-inf"), frozenset()))
        if not grace or charge.job.suspended:
            overrun.due = None
        if charge.job.suspended:  # it can neither be told nor free its memory, so its warning has lapsed
            self._warned[run, THREAT] = threatened, frozenset()
        elif overrun.cancelled or policy not in ACTED_ON or self._controller_is_silent:
            pass
        elif not grace:
            if overrun.told != policy and (run, policy) not in self._warned:
                self._warn(charge, None)
                self._warned[run, policy] = now, charge.pids
            overrun.told = policy
        elif not overrun.due:
            if not charge.pids <= named:
                if now - threatened < grace:  # one threat a grace period, at most
                    return
                self._warn(charge, grace)
                self._warned[run, THREAT] = now, charge.pids
            overrun.due, overrun.told = now + grace, policy
        elif overrun.due <= now and charge.snapshot.certain:
            self._cancel(overrun, charge, grace)

    def _tell(self, charge: Charge, first_line: str, is_urgent: bool = True) -> str:
        """The mark says that the agent or `watch` has told the job, whichever ran before this process."""
        message, mark = charge.message(first_line), marks.told(charge.job.id, charge.use.policy)
        if is_urgent or marks.age(charge.snapshot.node_dir, mark) > TELL_EVERY / 2:
            self._controller.ask(lambda api: api.notify(charge.job.id, message))
            charge.tell_logins(message)
            marks.renew(charge.snapshot.node_dir, mark)
        return message

    def _warn(self, charge: Charge, grace: float | None) -> None:
        outcome = f"; it will be cancelled if that lasts for {grace:g} s" if grace else ""
        outcome = "; the site does not enforce that yet" if charge.use.policy == "report_mode" else outcome
        text = f"{charge.complaint}{outcome}; `shardguard fit SIZE` tells what to ask for"
        self._announce(charge.event("warning", self._tell(charge, text, is_urgent=bool(grace)), grace))

    def _cancel(self, overrun: Overrun, charge: Charge, grace: float) -> None:
        job, reason = charge.job.id, f"after {grace:g} s: {charge.complaint}"
        message = self._tell(charge, f"cancelling {reason}")  # fails after a suspension or a requeue
        if self._admin_comment:
            comment = f"shardguard: cancelled {reason}"
            with self._requests(overrun, charge):
                self._controller.ask(lambda api: api.set_admin_comment(job, comment))
        if not self._controller_is_silent:
            self._controller.ask(lambda api: api.cancel(job))
            overrun.cancelled, overrun.due = True, None
            self.cancelled += 1
            self._log(f"event=cancelled {facts(charge.use)}")
            self._announce(charge.event("cancelled", message, grace))
