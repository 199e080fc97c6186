"""A snapshot as Prometheus metrics. What is unknown has no sample, and is never 0."""

from __future__ import annotations

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..slurm.job import Job
from ..state import launches
from ..text import SHOWN, plain
from .poll import Snapshot
from .usage import total

# Prometheus keeps the label `job` for itself.
GPU, JOB = ("gpu",), ("gpu", "job_id", "user")
METRICS = {
    "gpu_info": ((*GPU, "node", "uuid", "type"), "Always 1. `gpu` is Slurm's index."),
    "gpu_monitored": (GPU, "1 if the driver gave the memory of every process on the GPU."),
    "gpu_memory_bytes": (GPU, "The GPU's memory."),
    "gpu_used_bytes": (GPU, "What all processes hold on the GPU."),
    "gpu_unattributed_bytes": (GPU, "What processes of no known job hold on the GPU."),
    "gpu_shards": (GPU, "The GPU's shards."),
    "gpu_allocated_shards": (GPU, "The shards that jobs hold."),
    "job_info": (("job_id", "user", "name", "account", "partition"), "Always 1."),
    "job_used_bytes": (JOB, "What the job's processes hold on the GPU."),
    "job_budget_bytes": (JOB, "The job's share of the GPU's memory."),
    "job_busy_ratio": (JOB, "The fraction of the GPU's time that the job had in the last seconds."),
    "job_share_ratio": (JOB, "The job's shards over the GPU's."),
    "job_over_budget": ((*JOB, "policy"), "1 while the job holds more than its budget."),
    "source_up": (("source",), "1 if the source answered when it was last asked."),
    "last_poll_timestamp_seconds": ((), "When the last poll began."),
    "overruns_total": ((), "How often a job has gone over its budget."),
    "cancelled_jobs_total": ((), "How many jobs were cancelled for that."),
    "launches_total": (("outcome",), "Steps with shards that have started on the node."),
    "launch_paths_total": (("path",), "The same, by where their policy process came from."),
    "launches_without_record_total": ((), "Those that had no record of their job."),
    "job_ends_total": (("outcome",), "Shard jobs that have ended on the node."),
}


def _whose(job: Job, with_names: bool) -> list[str]:
    """The labels `user`, `name` and `account`. To Prometheus an empty label is the same as none."""
    return [plain(text) if with_names else "" for text in (job.user, job.name[:SHOWN], job.account)]


def families(snapshot: Snapshot, overruns: int, cancelled: int, with_names: bool = True) -> list[Metric]:
    made: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for name, (label_names, help) in METRICS.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        made[name] = kind(f"shardguard_{name}", help, labels=label_names)

    def add(name: str, value: float | None, *labels: str) -> None:
        if value is not None:
            made[name].add_metric(labels, value)

    for gpu in snapshot.gpus:
        add("gpu_info", 1, gpu.name, plain(snapshot.node), plain(gpu.uuid), plain(gpu.type))
        add("gpu_monitored", gpu.used is not None, gpu.name)
        add("gpu_memory_bytes", gpu.memory, gpu.name)
        add("gpu_used_bytes", gpu.used, gpu.name)
        add("gpu_unattributed_bytes", None if gpu.problem else total(gpu.strays.values()), gpu.name)
        add("gpu_shards", gpu.shards, gpu.name)
        add("gpu_allocated_shards", sum(use.shards for use in gpu.jobs.values()), gpu.name)
    for use in snapshot.uses():
        labels = use.gpu.name, str(use.job.id), _whose(use.job, with_names)[0]
        add("job_used_bytes", use.used, *labels)
        add("job_budget_bytes", use.budget, *labels)
        add("job_over_budget", use.over, *labels, use.policy)
        add("job_busy_ratio", use.busy, *labels)
        add(
            "job_share_ratio", use.shards / use.gpu.shards if use.shards and use.gpu.shards else None, *labels
        )
    for job in snapshot.by_job():
        add("job_info", 1, str(job.id), *_whose(job, with_names), plain(job.partition))
    for source in snapshot.sources:
        add("source_up", source not in snapshot.problems, source)
    add("last_poll_timestamp_seconds", snapshot.time)
    add("overruns_total", overruns)
    add("cancelled_jobs_total", cancelled)
    for outcome in launches.OUTCOMES:
        add("launches_total", snapshot.launches.get(outcome), outcome)
    for path in launches.PATHS:
        add("launch_paths_total", snapshot.launches.get(path), path)
    add("launches_without_record_total", snapshot.launches.get(launches.NO_RECORD))
    for end in launches.ENDS:
        add("job_ends_total", snapshot.launches.get(end), end.removeprefix("ended_"))
    return list(made.values())


class Latest(Collector):
    """A scrape gets the last poll's figures at once, whatever NVML or the controller is doing."""

    def __init__(self) -> None:
        self.families: list[Metric] = []

    def collect(self) -> list[Metric]:
        return self.families
