"""What the agent's reader and `watch` both do with each poll, and when they poll."""

from __future__ import annotations

import contextlib
import resource
import time
from collections.abc import Callable

from ..plan import Gpu
from ..state import readings, writes
from ..state.job_state import JobState
from ..state.ledger import Summary
from .overruns import Overruns
from .poll import Poller, Snapshot
from .usage import Use
from .victims import Victims

LONGEST_PAUSE = 4.0  # seconds between polls while a shard job runs
# Polls come sooner only within this part of a core, of which so many seconds can be saved up.
CPU_SHARE, CPU_SAVED = 0.002, 0.05


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _summary(use: Use) -> Summary:
    gpu = use.gpu
    held = Gpu(gpu.name, gpu.uuid, gpu.memory or 0, gpu.shards, use.shards, use.shards, len(use.pids))
    return Summary(held, use.used or 0, max(size or 0 for size in use.pids.values()))


def _record(snapshot: Snapshot) -> None:
    """Adds a poll to each shard job's readings. One that is unknown or cannot be stored leaves a pause."""
    with contextlib.suppress(OSError), writes.own_folder(snapshot.node_dir) as node:
        for job, uses in snapshot.by_job().items():
            state = JobState(node, job.id)
            if state.has("lock") and any(use.gpu.processes is not None for use in uses):
                kept = readings.load(state)
                is_complete = all(map(snapshot.is_complete, uses))
                seen = [_summary(use) for use in uses if use.pids and use.budget is not None]
                kept.add(snapshot.time, seen, is_complete)
                with contextlib.suppress(OSError):  # its folder has gone
                    writes.replace_file(node, f"{state.path}/readings", kept.encode(), 0o600)


class Service:
    def __init__(self, poller: Poller, overruns: Overruns, log: Callable[[str], None]) -> None:
        self.poller, self.overruns, self._log = poller, overruns, log
        self._victims = Victims(poller.controller, log)
        self.problems: dict[str, str] = {}
        self._jobs: set[int] = set()
        self.polled = self._looked = self._job_came = -1e9  # long ago
        self._cpu_limit = _cpu_seconds() + CPU_SAVED

    def is_due(self, jobs: set[int]) -> bool:
        """A pause is half the age of the youngest of these shard jobs, so that short jobs are seen."""
        now, cpu = time.monotonic(), _cpu_seconds()
        self._cpu_limit = min(self._cpu_limit + CPU_SHARE * (now - self._looked), cpu + CPU_SAVED)
        self._job_came = now if jobs - self._jobs else self._job_came
        self._jobs, self._looked = jobs, now
        if self.polled < self._job_came and self.overruns.any_open():
            return bool(jobs)  # a victim may fail in its first second
        early = (self.polled - self._job_came) / 2 if cpu < self._cpu_limit else LONGEST_PAUSE
        return bool(jobs) and now - self.polled >= min(early, LONGEST_PAUSE)

    def look_again_in(self) -> float:
        """The seconds until the next `is_due`. Polls come early only while a job is young."""
        return 0.25 if self._looked - self._job_came < 2 * LONGEST_PAUSE else 0.75

    def publish(self, snapshot: Snapshot) -> dict[str, str]:
        """Gives its own problems, by source."""
        return {}

    def step(self) -> None:
        self.polled = time.monotonic()
        snapshot = self.poller.poll(ask_controller=self.overruns.any_due(self.polled))
        _record(snapshot)
        self.overruns.update(snapshot, time.monotonic())
        self._victims.update(snapshot)
        gpus = [] if "nvml" in snapshot.problems else snapshot.gpus
        problems = {f"gpu{gpu.name}": gpu.problem for gpu in gpus if gpu.problem}
        problems |= snapshot.problems | self.publish(snapshot)
        for source, problem in problems.items():
            if self.problems.get(source) != problem:
                self._log(f"event=down source={source} error: {problem}")
        for source in sorted(self.problems.keys() - problems.keys()):
            self._log(f"event=up source={source}")
        self.problems = problems
