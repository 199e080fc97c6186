"""A shard step's end, in a policy process of its own. A job's last step on the node settles its account.

Root never reads the ledger. A child that has become the job's user does, and answers with an account's line.
"""

from __future__ import annotations

import posix
import time

from ..errors import ShardguardError, ShareError
from ..slurm import gres
from ..state import account as accounts
from ..state import job_state, launches, ledger, readings
from ..state.account import Account
from ..state.job_state import JobState, attempt
from .descriptors import LOCK, OUTPUT, receive

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..slurm.job import Job
    from .facts import Facts

PATIENCE = 0.6  # seconds for the children; spank/stepd.c ends this process after one
PATIENCE_TO_GROW = 5  # of 30
SIGKILL, SIGTERM = 9, 15
# The ledger's word counts for these keys of an account, and root's own for the others.
MEASURED = "shards total memory policy used peak shared_peak procs sampled refused stopped need".split()


def _mail(mailbox: int) -> dict[bytes, int]:
    found = {}
    while (message := receive(mailbox))[0]:
        kind, [found[kind]] = message
    return found


def _end_of_tasks(status: int) -> str:
    return "killed" if status in (SIGKILL, SIGTERM) else "failed" if status else "completed"


def _bare_account(facts: Facts, job: Job | None, marks: list[str]) -> Account:
    """What root knows without the ledger."""
    try:
        held = list(gres.job_shards(job.detail).values()) if job else []
    except ShareError:
        held = []
    doubts = {name for name in marks if name in accounts.DOUBTS}
    if not held or any(name.endswith(".running") for name in marks):
        doubts.add("lost")
    if "told.victim" in marks:
        doubts.add("crowded_out")
    return Account(
        job=facts.step.job_id,
        end=max((end for end in accounts.ENDS if end in marks), key=accounts.ENDS.index, default="completed"),
        user=job.user if job else str(facts.uid),
        node=facts.node,
        start=(job.start if job else 0) or int(time.time() - time.monotonic() + facts.deadline(0)),
        gpus=len(held),
        type=held[0].type if held and accounts.PLAIN.issuperset(held[0].type) else "",
        shards=max((shards.held for shards in held), default=0),
        doubts=frozenset(doubts),
    )


class Ending:
    def __init__(self, facts: Facts, become_user: Callable[[], None]) -> None:
        self._facts, self._become_user = facts, become_user
        self._state = state = JobState(facts.node_fd, facts.step.job_id)
        self._job = state.record(facts.uid)
        self._deadline = time.monotonic() + (PATIENCE_TO_GROW if facts.may_grow else PATIENCE)
        self._seen = readings.load(state)
        try:
            self._ledger = state.open("ledger", posix.O_RDONLY)  # which another step may remove
        except OSError:
            self._ledger = -1
        self._has_script = bool(self._job and self._job.has_script)
        # No other step follows this one, and its end is the job's.
        self._is_job = facts.step.is_whole_job or (
            facts.step.name == "0" and facts.made_job and not self._has_script
        )

    def _ledger_status(self) -> tuple[int, bool]:
        """Its size, and whether a program may have run without the driver layer."""
        if self._ledger < 0:
            return 0, True
        status = posix.fstat(self._ledger)
        return status.st_size, bool(status.st_mode & ledger.UNGUARDED)

    def _ask_controller(self) -> Callable[[], str]:
        """A job can trap SIGTERM and exit 0, and then only the controller knows that Slurm has ended it."""
        facts = self._facts
        own = _end_of_tasks(facts.status)
        if own == "killed" or not self._is_job or not (self._ledger_status()[0] or self._seen.gpus):
            return lambda: own
        from . import query

        answer = query.in_child(facts, lambda: query.is_running(facts), self._deadline)
        return lambda: {"yes": own, "no": "killed"}.get(answer(), "failed" if facts.status else "unknown")

    def _measure(self, bare: Account, marks: list[str]) -> Account:
        size, is_unguarded = self._ledger_status()
        is_unguarded |= "unguarded" in marks
        seen = self._seen
        if not (size or seen.gpus):
            bare = bare.changed(sampled=is_unguarded)
            return bare if seen.suffice(alone=is_unguarded) else bare.missing("unread")

        from . import query

        def measure() -> str:
            self._become_user()
            from . import measuring

            data = posix.pread(self._ledger, ledger.SIZE + 1, 0) if size else b""
            return measuring.measure(self._facts, self._job, data, seen, is_unguarded).encode()

        found = accounts.decode(query.in_child(self._facts, measure, self._deadline)())
        if not found:
            return bare.missing("lost")
        figures = {key: getattr(found, key) or getattr(bare, key) for key in MEASURED}
        return bare.changed(**figures, doubts=bare.doubts | found.doubts.intersection(accounts.DOUBTS))

    def _settle(self, account: Account, marks: list[str]) -> Account:
        """Adds to what the run's earlier steps have left. A folder that goes otherwise counts as lost."""
        start = self._job.start if self._job else 0
        earlier = self._state.account(start)
        account = earlier.joined(account) if earlier else account
        if "lost" in account.doubts or self._state.has_lost_figures() or not (earlier or "first" in marks):
            account = account.missing("lost")
        slot = launches.end_slot(account)
        if earlier and launches.end_slot(earlier) == slot:
            slot = launches.FILE_SIZE  # which counts nothing
        self._state.remove(is_settled=attempt(self._state.store_account, start, account))
        attempt(posix.write, self._facts.tasks_fd, f"{slot} {account.encode()}".encode())  # for slurmd's log
        return account

    def run(self) -> None:
        facts, state = self._facts, self._state
        await_end = self._ask_controller()  # its child must not inherit what is in the mailbox
        mail = _mail(facts.mailbox_fd)
        state.renew_record()
        if LOCK not in mail:  # its first policy process failed
            attempt(state.write, "lost")
            return
        end = _end_of_tasks(facts.status)
        if end != "completed":
            attempt(state.write, "unfinished" if end == "killed" and not self._is_job else end)
        if facts.has_faulted:
            attempt(state.write, "unguarded")
        state.discard(f"{facts.step.name}.running")
        if facts.step.is_whole_job and any(name.endswith(".running") for name in state.names()):
            attempt(state.write, "unfinished")

        is_last = state.leave(mail[LOCK])
        if not (is_last or facts.step.is_whole_job):
            return
        marks = [name for name in state.names() or ["lost"] if is_last or not name.endswith(".running")]
        account = self._measure(_bare_account(facts, self._job, marks), marks)
        end = max(account.end, await_end(), key=accounts.ENDS.index)
        account = account.changed(end=end, stopped=account.stopped and end == "failed")
        if is_last:
            settled = self._settle(account, marks)
            account = settled if self._is_job else account  # a step of salloc tells only of its own refusals
        elif end != "completed":
            attempt(state.write, end)
        # A batch script speaks for the steps that it starts.
        if OUTPUT in mail and (facts.step.is_whole_job or not self._has_script):
            self._tell_user(account, mail[OUTPUT], may_advise=self._is_job and is_last)

    def _tell_user(self, account: Account, output: int, may_advise: bool) -> None:
        self._become_user()
        from . import growth, telling

        try:
            attempt(telling.give_receipt, self._facts, self._job, account, output, may_advise)
            growth.grow(self._facts, account, output, self._job.nodes if self._job else 0)
        except ShardguardError:
            pass  # the launch has told of the fault


def end(facts: Facts, become_user: Callable[[], None]) -> None:
    if attempt(job_state.make_folder, facts.node_fd, "jobs"):
        attempt(job_state.prune, facts.node_fd)
        Ending(facts, become_user).run()
