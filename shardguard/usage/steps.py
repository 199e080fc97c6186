"""A job's peak on its fullest GPU, from what Slurm records of its steps. Pure.

Slurm has each step's largest task peak, and the sum of its task peaks. Steps that ran at the same time on the
same node are added up, as if their peaks had coincided.
"""

from __future__ import annotations

from operator import add, sub

from ..sizing.kinds import MIG_TYPE, Kind
from ..slurm import hostlist
from ..slurm.sacct import MOST_STEPS, JobRow, StepRow
from .run import FEWEST_SAMPLES, IDLE, RAN_ITS_COURSE, Load, Peak

# The peak, then the size and the processes of the least load, then those of the most.
Sizes = tuple[int, ...]
NOTHING: Sizes = (0,) * 5


def _sizes(step: StepRow) -> Sizes:
    """On the step's fullest node. Slurm does not say how many of the tasks were there."""
    largest, total = step.largest or 0, step.total or 0
    fewest, most = -(-step.tasks // step.node_count), max(step.tasks - step.node_count + 1, 1)
    # While the step runs, or if a node was lost, the sum may be of the last samples instead of the peaks.
    peak = max(largest, total // step.node_count)
    return peak, max(peak, largest * fewest), fewest, max(peak, largest * most), most


def _fullest(job: JobRow, steps: list[StepRow]) -> Sizes:
    if len(steps) == 1:
        return _sizes(steps[0])
    # Times are whole seconds, so a step that ends as another starts did not overlap it. Ends sort first.
    events = [(step.start, True, step) for step in steps]
    events += [(max(step.end, step.start + 1), False, step) for step in steps if step.end]
    events.sort(key=lambda event: event[:2])
    everywhere, fullest = NOTHING, NOTHING
    by_node: dict[str, Sizes] = {}
    for _, starts, step in events:
        change, sizes = add if starts else sub, _sizes(step)
        nodes = hostlist.expand(step.node_list) if step.node_count < job.node_count else ()
        for node in nodes:
            by_node[node] = tuple(map(change, by_node.get(node, NOTHING), sizes))
        if not nodes:
            everywhere = tuple(map(change, everywhere, sizes))
        if starts:
            for own in [by_node[node] for node in nodes] or by_node.values() or [NOTHING]:
                fullest = tuple(map(max, fullest, map(add, everywhere, own)))
    return fullest


def _divides(job: JobRow, step: StepRow) -> bool:
    return 0 < step.shards * job.node_count < job.held.shards * step.node_count


def doubt(job: JobRow, steps: list[StepRow]) -> str:
    """What keeps advice from a job whose GPU steps are these, whatever the source of its peak."""
    if any(_divides(job, step) for step in steps):
        return "step_shards"
    return "ended_early" if any(step.state not in RAN_ITS_COURSE for step in job.steps) else ""


def reading(job: JobRow, gpus: int, interval: int, kind: Kind | None) -> Peak | None:
    """`gpus` is the job's on each node, and `interval` the seconds between Slurm's samples."""
    steps = [step for step in job.steps if step.largest]
    own, enough = [step for step in job.steps if step.name != "extern"], FEWEST_SAMPLES * interval
    if not steps or len(job.steps) > MOST_STEPS:
        # A step that is too short to be sampled may have used the GPU.
        are_idle = own and all(step.largest == 0 and step.end - step.start >= enough for step in own)
        may_be_mig = not kind or MIG_TYPE.search(kind.type)  # which Slurm cannot read
        return Peak(0, doubt=IDLE) if are_idle and job.end and not steps and not may_be_mig else None
    peak, least, fewest, most, most_procs = _fullest(job, steps)
    for step in steps:
        if _divides(job, step):  # its budget is only its own part of the job's
            scale = job.held.shards * step.node_count / (step.shards * job.node_count)
            least = max(least, int(_sizes(step)[1] * scale))
    cause = doubt(job, steps)
    if any(step.largest is None and step.end - step.start >= enough for step in own):
        cause = "partly_read"
    if sum(step.end - step.start for step in steps) < enough:
        cause = "few_samples"
    loads = Load(least // gpus, -(-fewest // gpus)), Load(max(most, least) // gpus, -(-most_procs // gpus))
    return Peak(peak // gpus, *loads, cause)
