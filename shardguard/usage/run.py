"""One run of a job, whichever source it came from, and the advice on it. Pure."""

from __future__ import annotations

from typing import NamedTuple

from .. import budget
from ..settings import Settings
from ..sizing import advice
from ..sizing.advice import UNKNOWN
from ..sizing.kinds import Kind
from ..slurm.job import Job
from ..slurm.sacct import MOST_STEPS, JobRow

FEWEST_SAMPLES = 3
BUSY_PERCENT = 80  # of gres/gpuutil
IDLE = "idle"  # a verdict, beside those of `advice`
RAN_ITS_COURSE = ("COMPLETED", "")  # "" is a state that the source does not know

# Why there is no advice; the first that holds is given. Programs read the keys, in JSON and CSV.
DOUBTS = {
    "no_reading": "no sample saw it on a GPU",
    "idle": "it never used its GPU",
    "too_many_steps": f"it has more than {MOST_STEPS:,} steps",
    "unknown_gpu": "its GPU's size is unknown here",
    "several_gpus": "it has several GPUs on a node",
    "running": "it is still running",
    "note_due": "its node has not yet written its note",
    "no_note": "its note is missing or unreadable, and samples can miss a part of its use",
    "ran_into_cap": "it ran into its cap, so its full need is unknown",
    "ended_early": "it or a step ended early, perhaps before its peak",
    "few_samples": "it was sampled too few times",
    "partly_read": "part of it has no reading",
    "step_shards": "its steps divide its shards among them",
    "fills": "it took most of what it saw, so it may need far less, or more",
    "uneven_tasks": "its processes are unequal, or may lie unevenly on its nodes",
    "too_large": "with a margin, it needs a larger GPU",
    "busy": "it kept its GPU busy, so sharing would slow it",
    "earlier_run": "an earlier run of it may have needed more",
}


class Load(NamedTuple):
    """The budget that holds the processes on one GPU, where each gets an equal part of it."""

    size: int
    procs: int


class Peak(NamedTuple):
    """Of the job's fullest GPU. Where the source cannot tell which task ran where, it gives two bounds."""

    peak: int  # 0 only with a doubt, such as IDLE
    least: Load = Load(0, 1)  # which decides whether the job was over
    most: Load = Load(0, 1)  # on which advice rests
    doubt: str = ""  # a key of DOUBTS


class Run(NamedTuple):
    job: JobRow
    kind: Kind | None
    peak: int | None  # of several GPUs whose use is known only as a sum, the mean
    shards: int  # on each GPU; 0 for a job that asked for whole GPUs
    gpus: int  # on each node
    doubt: str
    verdict: str = UNKNOWN
    enough: int | None = None  # the shards that would do, if the run ended no sooner than it would have
    exempt: bool = False
    at_least: int | None = None  # the shards that hold what a job that was refused, or over, is known to need
    refused: bool | None = None  # whether it ran into its cap, which only a note tells
    needed: int | None = None  # the least budget that would have granted the last refused request

    @property
    def would_do(self) -> int | None:
        return None if self.doubt else self.enough

    @property
    def budget(self) -> int | None:
        return (self.kind.gpu(self.shards or self.kind.shards).job_budget or None) if self.kind else None

    @property
    def gpu_hours(self) -> float:
        """A shard counts as its share of a GPU."""
        hours = self.gpus * self.job.node_count * self.job.seconds / 3600
        if not self.shards:
            return hours
        return hours * self.shards / self.kind.shards if self.kind else 0

    @property
    def spare_gpu_hours(self) -> float:
        if self.verdict != advice.SPARE or not self.kind or not self.would_do:
            return 0
        return self.gpu_hours * (1 - self.would_do / (self.shards or self.kind.shards))

    def request(self, shards: int | None) -> str | None:
        """'shard:a100:2' or 'gpu:a100:1'."""
        if not self.kind or not shards:
            return None
        if shards == self.kind.shards or self.gpus > 1:
            return f"gpu:{self.kind.type}:{self.gpus}" if self.kind.type else f"gpu:{self.gpus}"
        return f"{self.kind.request}:{shards}"

    @property
    def gres(self) -> str | None:
        return self.request(self.would_do)


def gpus_per_node(job: JobRow, kind: Kind | None) -> int:
    """Slurm puts a job's shards on one GPU of a node, unless the site lets them span several."""
    if job.held.shards:
        return -(-job.held.shards // (job.node_count * kind.shards)) if kind else 1
    return -(-job.held.gpus // job.node_count)


def judged(job: JobRow, kind: Kind | None, reading: Peak | None, gpus: int, settings: Settings) -> Run:
    """`gpus` is how many the job has on each node."""
    shards = -(-job.held.shards // (job.node_count * gpus))
    shards = min(shards, kind.shards) if kind else shards
    if not reading:
        # Slurm records a step's use only when the step ends.
        doubt = "too_many_steps" if len(job.steps) > MOST_STEPS else "no_reading" if job.end else "running"
        return Run(job, kind, None, shards, gpus, doubt)
    if not (peak := reading.peak):
        return Run(job, kind, 0, shards, gpus, reading.doubt, IDLE if reading.doubt == IDLE else UNKNOWN)
    if not kind or not kind.memory:
        return Run(job, kind, peak, shards, gpus, "unknown_gpu")

    def advise(load: Load, held: int = shards or kind.shards) -> advice.Advice:
        return advice.advise(load.size, kind.gpu(held, load.procs), settings.headroom)

    least = advise(reading.least)
    most = least if reading.most == reading.least else advise(reading.most)
    doubts = {
        "several_gpus": gpus > 1,
        "running": not job.end,
        "ended_early": job.state not in RAN_ITS_COURSE,
        "fills": least.fills,
        "uneven_tasks": most.fills or (most.verdict == advice.OVER and least.verdict != advice.OVER),
        "too_large": not most.shards,
        "busy": not shards and any(step.utilization >= BUSY_PERCENT * step.node_count for step in job.steps),
    }
    found = [key for key in DOUBTS if doubts.get(key) or key == reading.doubt]
    doubt, enough = found[0] if found else "", None if {*found} - {"ended_early"} else most.shards
    spare = not doubt and most.verdict == advice.SPARE
    verdict = advice.FITS if least.verdict == advice.SPARE and not spare else least.verdict
    exempt, at_least = False, None
    if verdict == advice.OVER:
        owner = Job(job.number, job.uid, job.user, job.account, job.qos, job.partition, job.name, "")
        exempt = bool(budget.exemption(owner, settings))
        if reading.least.size <= kind.memory:
            at_least = enough or advise(reading.least, kind.shards).shards or kind.shards
    return Run(job, kind, peak, shards, gpus, doubt, verdict, enough, exempt, at_least)


def with_earlier(last: Run, earlier: Run | None) -> Run:
    """Advice that holds for an earlier run of a requeued or resized job too. None is one without a record."""
    if not (last.would_do and last.kind) or (earlier and earlier.verdict == IDLE):
        return last
    enough = earlier.enough if earlier and earlier.kind and earlier.kind[:3] == last.kind[:3] else None
    if last.verdict == advice.SPARE and not (enough and enough < (last.shards or last.kind.shards)):
        last = last._replace(verdict=advice.FITS)
    return last._replace(enough=max(enough or 0, last.enough or 0), doubt="" if enough else "earlier_run")
