"""What follows from a job's account: advice, and the line that the job gets as it ends. Pure."""

from __future__ import annotations

from ..sizes import describe
from ..text import word
from . import advice
from .requests import gres_name, size_flag

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..slurm.job import Job
    from ..state.account import Account


def advise(account: Account, headroom: int) -> advice.Advice:
    """It names shards only for a whole account of one GPU, of a job that was refused nothing."""
    if not account.shards:
        return advice.Advice(advice.UNKNOWN)
    # Each process gets an equal part, which must hold the largest.
    need = max(account.peak, account.shared_peak * account.procs)
    if account.is_whole and account.gpus == 1 and not account.refused:
        found = advice.advise(need, account.gpu, headroom)
        if found.verdict != advice.OVER or account.is_over:
            return found
    found = advice.advise(account.peak, account.gpu, headroom, "sized_itself" in account.doubts)
    return advice.Advice(advice.FITS if found.verdict == advice.SPARE else found.verdict, None, found.fills)


def needed_shards(account: Account) -> int | None:
    """The fewest that would have granted the last refused request. They may be more than the GPU has."""
    if not (account.need and account.memory and account.gpus == 1):
        return None
    return -(-account.need * account.total // account.memory)


def _peak(account: Account, job: Job | None) -> str:
    """'peak 2.9 of 12 GiB', or 'sampled peak 600 MiB of 12 GiB on n2'."""
    peak, budget = describe(account.peak), describe(account.gpu.job_budget)
    text = f"peak {peak[:-4] if peak[-3:] == budget[-3:] else peak} of {budget}"
    if job and job.nodes > 1:
        text += f" on {word(account.node)}"
    if job and job.component is not None:
        text += f" in component {job.component}"
    return f"sampled {text}" if account.sampled else text


def line(account: Account, job: Job | None, headroom: int, may_advise: bool, by_size: int = 0) -> str:
    """Empty where there is nothing to say. `by_size` is as in a plan."""
    if account.policy != "enforced" or not account.gpu.job_budget:
        return ""
    if account.refused:
        return f"{_peak(account, job)}; the job ran into its cap"
    if account.sampled and "uncounted" in account.doubts:
        return f"{_peak(account, job)}; a program ran without the driver layer"
    found = advise(account, headroom)
    if not may_advise or found.verdict != advice.SPARE:
        return ""
    count = "1 shard" if found.shards == 1 else f"{found.shards} shards"
    flag = f"--gres={gres_name(account.type)}:{found.shards}"
    if by_size:
        flag = size_flag(account.gpu, found.shards or 1, headroom, by_size)
    request = "there" if job and job.nodes > 1 else f"({flag})"
    return f"{_peak(account, job)}; {count} would do {request}"
