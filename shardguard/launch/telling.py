"""Writes to a job's output as it ends. It runs as the job's user."""

from __future__ import annotations

import posix

from ..settings import Settings
from ..sizing import receipt
from ..slurm.variables import StepVariables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..slurm.job import Job
    from ..state.account import Account
    from .facts import Facts


def _is_at_line_start(output: int) -> bool:
    """Only a file can tell; a pipe and a terminal cannot."""
    status = posix.fstat(output)
    if status.st_mode & 0o170000 != 0o100000:
        return False
    try:
        with open(f"/proc/self/fd/{output}", "rb", 0) as file:
            return posix.pread(file.fileno(), 1, max(status.st_size - 1, 0)) in (b"", b"\n")
    except OSError:
        return False


def say(facts: Facts, output: int, line: str) -> None:
    """On a line of its own, also after a progress bar. Raises OSError."""
    if facts.terminal:
        output = posix.open(facts.terminal, posix.O_WRONLY | posix.O_NOCTTY)
    start = "" if _is_at_line_start(output) else "\n"
    posix.write(output, f"{start}shardguard: {line}\n".encode())


def give_receipt(facts: Facts, job: Job | None, account: Account, output: int, may_advise: bool) -> None:
    settings = Settings(facts.words)
    # A script's receipt is the job's only one, and knows nothing of the other nodes, nor of earlier runs.
    knows_all = job and job.nodes and not job.restarts and (job.nodes == 1 or not facts.step.is_whole_job)
    _, by_size = StepVariables(facts.step, facts.variables).asked or (0, 0)
    line = receipt.line(account, job, settings.headroom, may_advise and bool(knows_all), by_size)
    if line and not (settings.quiet or facts.request.quiet):
        say(facts, output, line)
