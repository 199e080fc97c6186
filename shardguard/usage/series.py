"""The series of `shardguard watch` as the source. They give each GPU's peak apart, on any Slurm release."""

from __future__ import annotations

import functools
import pwd
from collections.abc import Iterator
from dataclasses import dataclass

from ..sizes import is_count
from ..sizing.kinds import Kind
from ..slurm import hostlist
from ..slurm.sacct import Held, JobRow
from ..text import SHOWN
from . import steps
from .cards import Cards
from .progress import days
from .prometheus import Labels, Prometheus, PrometheusError
from .run import FEWEST_SAMPLES, Load, Peak, Run, gpus_per_node, judged

POLLED = "shardguard_last_poll_timestamp_seconds"
NAMES = ("user", "account", "partition", "name")  # labels of a job
LOOKBACK = 300  # seconds; the least period over which to look for a node's own series

Gpu = tuple[str, str]  # the labels `instance` and `gpu`


@dataclass
class GpuSeries:
    """One job on one GPU."""

    peak: int = 0
    budget: int = 0  # 0 for a job without shards, and on a GPU that is not the job's
    samples: int = 0
    last_day: int = 0  # the end of the last period that has a sample


Uses = dict[Gpu, GpuSeries]  # of one job


def _gpu(labels: Labels) -> Gpu:
    return labels.get("instance", ""), labels.get("gpu", "")


def _job_id(labels: Labels) -> int:
    return int(labels["job_id"]) if is_count(labels.get("job_id", "")) else 0


class Series:
    """What Prometheus has of a period: of every job, or of the `only` one."""

    def __init__(self, server: Prometheus, cards: Cards, start: int, end: int, only: int = 0) -> None:
        self._server, self._cards, self._start, self._end = server, cards, start, max(end, start + 1)
        self._selector = f'{{job_id="{only}"}}' if only else ""
        self._uses: dict[int, Uses] = {}
        self._nodes: dict[Gpu, str] = {}
        self._kinds: dict[Gpu, Kind] = {}
        self._intervals: dict[str, float] = {}  # the seconds between samples, by instance
        for first, last in days(start, self._end, "Prometheus", lambda: len(self._uses)):
            self._read_gpus(max(last - first, LOOKBACK), last)
            self._read_uses(self._uses, self._selector, first, last)
        if not self._nodes:
            raise PrometheusError(
                f"{server.url} has no series of `shardguard watch` in that period; have it scrape them"
            )

    def _over(self, function: str, metric: str, seconds: int, at: int) -> list[tuple[Labels, float]]:
        return self._server.query(f"{function}_over_time(shardguard_{metric}[{seconds}s])", at)

    def _read_gpus(self, seconds: int, at: int) -> None:
        memory, shards = (
            {_gpu(labels): int(value) for labels, value in self._over("max", metric, seconds, at)}
            for metric in ("gpu_memory_bytes", "gpu_shards")
        )
        for labels, _ in self._over("max", "gpu_info", seconds, at):
            gpu = _gpu(labels)
            # Prometheus renames our label where the scrape configuration sets `node` too.
            self._nodes[gpu] = labels.get("exported_node") or labels.get("node", "")
            facts = labels.get("type", ""), shards.get(gpu, 0), memory.get(gpu, 0)
            self._kinds[gpu] = self._cards.as_measured(*facts)
        most, least, count = (f"{name}_over_time({POLLED}[{seconds}s])" for name in ("max", "min", "count"))
        for labels, interval in self._server.query(f"({most} - {least}) / ({count} - 1) > 0", at):
            instance = _gpu(labels)[0]  # an outage stretches a day's mean, so the shortest counts
            self._intervals[instance] = min(interval, self._intervals.get(instance, interval))

    def _read_uses(self, uses: dict[int, Uses], selector: str, first: int, last: int) -> None:
        def each(function: str, metric: str) -> Iterator[tuple[GpuSeries, int]]:
            for labels, value in self._over(function, metric + selector, max(last - first, 1), last):
                use = uses.setdefault(_job_id(labels), {}).setdefault(_gpu(labels), GpuSeries())
                use.last_day = last
                yield use, int(value)

        for use, size in each("max", "job_used_bytes"):
            use.peak = max(use.peak, size)
        for use, count in each("count", "job_used_bytes"):
            use.samples += count
        for use, size in each("max", "job_budget_bytes"):
            use.budget = max(use.budget, size)

    def _seconds(self, uses: Uses) -> float:
        return max((use.samples * self._intervals.get(gpu[0], 0) for gpu, use in uses.items()), default=0)

    def _on_its_nodes(self, job: JobRow, uses: dict[int, Uses]) -> Uses:
        nodes = set(hostlist.expand(job.node_list))
        return {gpu: use for gpu, use in uses.get(job.number, {}).items() if self._nodes.get(gpu) in nodes}

    def run_of(self, job: JobRow) -> Run:
        """For a run that Slurm's accounting has listed."""
        uses = self._on_its_nodes(job, self._uses)
        slack = 3 * max((self._intervals.get(gpu[0], 0) for gpu in uses), default=0) + job.seconds / 20
        # A requeued job keeps its id, so its series may cover other runs than this one.
        if uses and (job.start < self._start or self._seconds(uses) > job.seconds + slack):
            exact: dict[int, Uses] = {}
            self._read_uses(exact, f'{{job_id="{job.number}"}}', job.start, job.end or self._end)
            uses = self._on_its_nodes(job, exact)
        # A job without shards has a series only while it has processes on the GPU.
        gaps = job.held.shards and self._seconds(uses) + slack < job.seconds * 0.8
        misses_nodes = len({self._nodes[gpu] for gpu in uses}) < job.node_count
        return self._judged(job, uses, is_partial=bool(gaps) or misses_nodes)

    def _judged(self, job: JobRow, uses: Uses, is_partial: bool) -> Run:
        own = [gpu for gpu, use in uses.items() if use.budget] or list(uses)
        seen = -(-len(own) // len({instance for instance, _ in own})) if own else 1
        kinds = [self._kinds.get(gpu) for gpu, use in uses.items() if use.budget or use.peak]
        are_alike = len({kind and (kind.memory, kind.shards) for kind in kinds}) == 1
        kind = (kinds[0] if are_alike else None) or self._cards.of(job)
        gpus, reading = max(gpus_per_node(job, kind), seen), None
        if peak := max((use.peak for use in uses.values()), default=0):
            # The batch script and the extern step count as tasks only where nothing else ran.
            started = [step for step in job.steps if step.name.partition("+")[0].isdecimal()]
            procs = max((-(-step.tasks // step.node_count) for step in started), default=1)
            load = Load(peak, -(-procs // gpus))
            doubt = "partly_read" if is_partial else steps.doubt(job, started)
            if min(use.samples for use in uses.values()) < FEWEST_SAMPLES:
                doubt = "few_samples"
            reading = Peak(peak, load, load, doubt)
        return judged(job, kind, reading, gpus, self._cards.settings)

    def runs(self, user: str | None, running: bool) -> Iterator[Run]:
        """Without Slurm's accounting: the jobs of `user`, or of all. A job's runs count as one."""
        info, count = f"job_info{self._selector}", len(self._uses)
        now, before = (
            {_job_id(job) for job, _ in self._server.query(f"shardguard_{info}", at)}
            for at in (self._end, self._start)
        )
        for first, last in days(self._start, self._end, "Prometheus", lambda: count):
            for labels, _ in self._over("max", info, last - first, last):
                number = _job_id(labels)
                is_wanted = user in (None, labels.get("user")) and (running or number not in now)
                if is_wanted and (uses := self._uses.pop(number, None)):
                    job = self._row(number, labels, uses, running=number in now)
                    yield self._judged(job, uses, is_partial=number in before)

    def _row(self, number: int, labels: Labels, uses: Uses, running: bool) -> JobRow:
        """What sacct would have said, as far as the series tell it."""
        shards = 0
        for gpu, use in uses.items():
            kind = self._kinds.get(gpu)
            if use.budget:
                shards += round(use.budget * kind.shards / kind.memory) if kind and kind.memory else 1
        user, account, partition, name = (labels.get(key, "")[:SHOWN] for key in NAMES)
        nodes = sorted({self._nodes.get(gpu, gpu[0]) for gpu in uses})
        seconds, end = round(self._seconds(uses)), max(use.last_day for use in uses.values())
        names = (str(number), number, user, _uid(user), account, "", partition, name)
        ran = ("RUNNING", end - seconds, 0) if running else ("", end - seconds, end)
        held = Held(shards, 0 if shards else len(uses), "")
        return JobRow(*names, *ran, ",".join(nodes), len(nodes), seconds, held, [])


@functools.lru_cache(maxsize=4096)
def _uid(user: str) -> int:
    try:
        return pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        return -1
