"""A snapshot as Prometheus metrics. What is unknown has no sample, and is never 0."""

from __future__ import annotations

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..state import launches
from ..text import SHOWN, plain
from .poll import Snapshot
from .usage import total


def families(snapshot: Snapshot, overruns: int, cancelled: int, with_names: bool = True) -> list[Metric]:
    made: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}

    def add(name: str, value: float | None, labels: dict[str, str], help: str) -> None:
        if name not in made:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            made[name] = kind(f"shardguard_{name}", help, labels=list(labels))
        if value is not None:
            made[name].add_metric([plain(text) for text in labels.values()], value)

    def private(text: str) -> str:
        return text if with_names else ""  # to Prometheus an empty label is the same as none

    for gpu in snapshot.gpus:
        own, shards = {"gpu": gpu.name}, sum(use.shards for use in gpu.jobs.values())
        card = {"node": snapshot.node, "uuid": gpu.uuid, "type": gpu.type}
        strays = None if gpu.problem else total(gpu.strays.values())
        add("gpu_info", 1, own | card, "Always 1. `gpu` is Slurm's index.")
        add("gpu_monitored", gpu.used is not None, own, "1 if the driver gave every process's memory.")
        add("gpu_memory_bytes", gpu.memory, own, "The GPU's memory.")
        add("gpu_used_bytes", gpu.used, own, "What all processes hold on the GPU.")
        add("gpu_unattributed_bytes", strays, own, "What processes of no known job hold on the GPU.")
        add("gpu_shards", gpu.shards, own, "The GPU's shards.")
        add("gpu_allocated_shards", shards, own, "The shards that jobs hold.")
    for job, uses in snapshot.by_job().items():
        whose = {"job_id": str(job.id), "user": private(job.user)}  # Prometheus keeps `job` for itself
        about = {"name": private(job.name[:SHOWN]), "account": private(job.account)}
        add("job_info", 1, whose | about | {"partition": job.partition}, "Always 1.")
        for use in uses:
            own = {"gpu": use.gpu.name} | whose
            share = use.shards / use.gpu.shards if use.shards and use.gpu.shards else None
            add("job_used_bytes", use.used, own, "What the job's processes hold on the GPU.")
            add("job_budget_bytes", use.budget, own, "The job's share of the GPU's memory.")
            add("job_busy_ratio", use.busy, own, "The job's fraction of the GPU's time in the last seconds.")
            add("job_share_ratio", share, own, "The job's shards over the GPU's.")
            add("job_over_budget", use.over, own | {"policy": use.policy}, "1 while it is over its budget.")
    for source in snapshot.sources:
        is_up = source not in snapshot.problems
        add("source_up", is_up, {"source": source}, "1 if the source answered when it was last asked.")
    add("last_poll_timestamp_seconds", snapshot.time, {}, "When the last poll began.")
    add("overruns_total", overruns, {}, "How often a job has gone over its budget.")
    add("cancelled_jobs_total", cancelled, {}, "How many jobs were cancelled for that.")
    count = snapshot.launches.get
    for outcome in launches.OUTCOMES:
        add("launches_total", count(outcome), {"outcome": outcome}, "Shard steps that have started here.")
    for path in launches.PATHS:
        add("launch_paths_total", count(path), {"path": path}, "The same, by their policy process's origin.")
    add("launches_without_record_total", count(launches.NO_RECORD), {}, "Those without their job's record.")
    for end in launches.ENDS:
        add("job_ends_total", count(end), {"outcome": end.removeprefix("ended_")}, "Shard jobs that ended.")
    return list(made.values())
