"""Adds a poll to each shard job's readings. One that is unknown or cannot be stored leaves a pause there."""

from __future__ import annotations

import contextlib

from ..plan import Gpu
from ..state import readings, writes
from ..state.job_state import JobState
from ..state.ledger import Summary
from .poll import Snapshot
from .usage import Use


def _summary(use: Use) -> Summary:
    gpu = use.gpu
    held = Gpu(gpu.name, gpu.uuid, gpu.memory or 0, gpu.shards, use.shards, use.shards, len(use.pids))
    return Summary(held, use.used or 0, max(size or 0 for size in use.pids.values()))


def record(snapshot: Snapshot) -> None:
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
