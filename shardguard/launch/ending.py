"""A shard step's end, in a policy process of its own: leave the job's folder, and write the receipt."""

from __future__ import annotations

import posix

from ..errors import ShardguardError
from ..settings import Settings
from ..state import job_state, ledger
from ..state.job_state import JobState, attempt
from . import descriptors
from .beginning import LOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..slurm.job import Job
    from .facts import Channels, Facts

OUTPUT = b"e"  # the message in the mailbox that has the first task's standard error


def _write_receipt(facts: Facts, job: Job | None, ledger_fd: int, output: int, is_whole: bool) -> None:
    from ..sizing import receipt  # of the bundle's second part
    from ..slurm.allocation import Allocation

    settings = Settings(facts.words)
    if settings.quiet or facts.request.quiet:
        return
    summaries = ledger.summaries(posix.read(ledger_fd, ledger.SIZE + 1))
    for line in receipt.lines(
        summaries, Allocation(facts.step, job, []), facts.node, settings.headroom, is_whole
    ):
        if facts.terminal:
            output = posix.open(facts.terminal, posix.O_WRONLY | posix.O_NOCTTY)
        posix.write(output, f"shardguard: {line}\n".encode())


def _open_used_ledger(state: JobState) -> int | None:
    try:
        fd = state.open("ledger", posix.O_RDONLY)
    except OSError:
        return None
    return fd if posix.fstat(fd).st_size else None


def end(facts: Facts, channels: Channels, become_user: Callable[[], None]) -> None:
    """Root opens the ledger before the folder goes. Only the job's user reads it."""
    if not attempt(job_state.make_folder, channels.node_dir, "jobs"):
        return
    state = JobState(channels.node_dir, facts.step.job_id)
    job, ledger_fd = state.record(facts.uid), _open_used_ledger(state)
    state.discard(f"{facts.step.name}.option")
    state.renew_record()
    if facts.has_failed:
        attempt(state.write, "incomplete")
    outputs, was_held = [], False
    while (message := descriptors.receive(channels.mailbox))[0]:
        kind, [fd] = message
        if kind == OUTPUT:
            outputs.append(fd)
        elif kind == LOCK:
            was_held = True
            posix.close(fd)
    removed = state.remove_if_unused()
    attempt(job_state.prune, channels.node_dir)

    # A batch script or an interactive shell speaks for the steps that it starts.
    speaks_for_job = facts.step.is_whole_job or (removed and not (job and job.has_script))
    if was_held and outputs and ledger_fd is not None and speaks_for_job:
        become_user()
        try:
            _write_receipt(facts, job, ledger_fd, outputs[0], bool(removed) and "incomplete" not in removed)
        except (OSError, ShardguardError):
            pass  # the job's output has gone, or the launch has told of the fault
