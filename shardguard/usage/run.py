"""One run of a job, whichever source it came from, and the advice on it. Pure."""

from __future__ import annotations

from typing import NamedTuple

from .. import budget
from ..settings import Settings
from ..sizing import advice
from ..sizing.kinds import Kind
from ..slurm.job import Job
from ..slurm.sacct import JobRow

FEWEST_SAMPLES = 3
# Interactive jobs seldom end by themselves. "" is a state that the source does not know.
RAN_ITS_COURSE = ("COMPLETED", "TIMEOUT", "CANCELLED", "")

# Why there is no advice. The keys appear in JSON and CSV, where programs read them.
DOUBTS = {
    "no_reading": "no sample saw it on a GPU",
    "unknown_gpu": "its GPU's size is unknown here",
    "several_gpus": "it has several GPUs on a node",
    "running": "it is still running",
    "ended_early": "it or a step ended early, perhaps before its peak",
    "few_samples": "it was sampled too few times",
    "partly_read": "part of it has no reading",
    "step_shards": "its steps divide its shards among them",
    "fills": "it took most of what it saw, so it may need far less, or more",
    "uneven_tasks": "its tasks may lie unevenly on its nodes",
    "too_large": "with a margin, it needs a larger GPU",
}


class Load(NamedTuple):
    """The budget that holds the processes on one GPU, where each gets an equal part of it."""

    size: int
    procs: int


class Peak(NamedTuple):
    """Of the job's fullest GPU. Where the source cannot tell which task ran where, it gives two bounds."""

    peak: int
    least: Load  # which decides whether the job was over
    most: Load  # on which advice rests
    doubt: str = ""  # a key of DOUBTS


class Run(NamedTuple):
    job: JobRow
    kind: Kind | None
    peak: int | None  # of several GPUs whose use is known only as a sum, the mean
    shards: int  # on each GPU; 0 for a job that asked for whole GPUs
    gpus: int  # on each node
    doubt: str
    verdict: str = advice.UNKNOWN
    would_do: int | None = None  # shards
    exempt: bool = False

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

    @property
    def gres(self) -> str | None:
        """What would have done: 'shard:a100:2' or 'gpu:a100:1'."""
        if not self.kind or not self.would_do:
            return None
        if self.would_do == self.kind.shards:
            return f"gpu:{self.kind.type}:1" if self.kind.type else "gpu:1"
        return f"{self.kind.request}:{self.would_do}"


def gpus_per_node(job: JobRow, kind: Kind | None) -> int:
    """Slurm puts a job's shards on one GPU of a node, unless the site lets them span several."""
    if job.held.shards:
        return -(-job.held.shards // (job.node_count * kind.shards)) if kind else 1
    return -(-job.held.gpus // job.node_count)


def judged(job: JobRow, kind: Kind | None, reading: Peak | None, gpus: int, settings: Settings) -> Run:
    """`gpus` is how many the job has on each node."""
    shards = -(-job.held.shards // (job.node_count * gpus))
    shards = min(shards, kind.shards) if kind else shards
    peak = reading.peak if reading else None
    if not reading or not kind or not kind.memory:
        # Slurm records a step's use only when the step ends.
        doubt = "unknown_gpu" if reading else "no_reading" if job.end else "running"
        return Run(job, kind, peak, shards, gpus, doubt)

    def advise(load: Load) -> advice.Advice:
        return advice.advise(load.size, kind.gpu(shards or kind.shards, load.procs), settings.headroom)

    least = advise(reading.least)
    most = least if reading.most == reading.least else advise(reading.most)
    doubts = {
        "several_gpus": gpus > 1,
        "running": not job.end,
        "ended_early": job.state not in RAN_ITS_COURSE,
        reading.doubt: bool(reading.doubt),
        "fills": least.fills,
        "uneven_tasks": most.fills or (most.verdict == advice.OVER and least.verdict != advice.OVER),
        "too_large": not most.shards,
    }
    doubt = next((key for key, holds in doubts.items() if holds), "")
    spare = not doubt and most.verdict == advice.SPARE
    verdict = advice.FITS if least.verdict == advice.SPARE and not spare else least.verdict
    exempt = False
    if verdict == advice.OVER:
        owner = Job(job.number, job.uid, job.user, job.account, job.qos, job.partition, job.name, "")
        exempt = bool(budget.exemption(owner, settings))
    return Run(job, kind, peak, shards, gpus, doubt, verdict, None if doubt else most.shards, exempt)
