"""The line that a job gets as it ends, if there is anything to say. Pure."""

from __future__ import annotations

from ..sizes import describe
from ..slurm.allocation import Allocation
from ..state.ledger import PARTIAL_STEP, RAN_OUT, SIZED_ITSELF, Summary
from ..text import word
from . import advice


def _peak(summary: Summary, place: str) -> str:
    """'peak 2.9 of 12 GiB', or 'peak 600 MiB of 12 GiB'."""
    peak, budget = describe(summary.peak), describe(summary.gpu.job_budget)
    return f"peak {peak[:-4] if peak[-3:] == budget[-3:] else peak} of {budget}{place}"


def _fewer_shards(summary: Summary, headroom: int) -> int | None:
    if summary.flags & PARTIAL_STEP:  # such a step needs its own count, and may have filled its own card
        return None
    gpu = summary.gpu
    # Each process gets an equal part, which must hold the largest.
    need = max(summary.peak, summary.process_peak * gpu.procs)
    found = advice.advise(need, gpu, headroom, sized_itself=bool(summary.flags & SIZED_ITSELF))
    return found.shards if found.verdict == advice.SPARE else None


def lines(summaries: list[Summary], held: Allocation, node: str, headroom: int, is_whole: bool) -> list[str]:
    """`is_whole` is false where a task has failed or still runs, or where the ledger has missed a step."""
    job, step = held.job, held.step
    is_spread = bool(job and job.nodes > 1)
    place = f" on {word(node)}" if is_spread else ""
    if job and job.component is not None:
        place += f" in component {job.component}"
    ran_out = [summary for summary in summaries if summary.flags & RAN_OUT]
    if ran_out:
        return [f"{_peak(summary, place)}; the job ran into its cap" for summary in ran_out]
    # A script's receipt is the job's only one, and knows nothing of the other nodes.
    misses_nodes = not (job and job.nodes) or (is_spread and bool(step and step.is_whole_job))
    if len(summaries) != 1 or not is_whole or misses_nodes or not held.gres:
        return []
    shards = _fewer_shards(summaries[0], headroom)
    if not shards:
        return []
    count = f"{shards} shards" if shards > 1 else "1 shard"
    request = "there" if is_spread else f"(--gres={held.gres}:{shards})"
    return [f"{_peak(summaries[0], place)}; {count} would do {request}"]
