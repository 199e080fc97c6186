"""What the monitor has against one job in one poll, as text for its owner and as JSON for the site."""

from __future__ import annotations

import contextlib
import os
from functools import cached_property

from ..plan import MIB
from ..sizing.advice import CONTEXT_EXCESS
from ..slurm import processes
from ..text import word
from . import causes
from .poll import Snapshot
from .usage import Use, total

MOST_NAMED = 8  # processes in a message
MOST_EXCUSED = 8  # processes
PTS_MAJOR = 136


def mib(size: int | None) -> int:
    return -(-(size or 0) // MIB)


def facts(use: Use) -> str:
    """The words of a log line."""
    return (
        f"job={use.job.id} user={word(use.job.user)} name={word(use.job.name)} gpu={use.gpu.name} "
        f"used={mib(use.used)}M budget={(use.budget or 0) // MIB}M policy={use.policy}"
    )


class Process:
    def __init__(self, pid: int, use: Use) -> None:
        self.pid, self.use, self.gpu, self.used = pid, use, use.gpu, use.pids[pid]
        self.stat = processes.stat(pid)
        self.is_login = causes.is_login(pid)

    def __str__(self) -> str:
        name = f" ({word(self.stat.name)})" if self.stat.name else ""
        size = "memory" if self.used is None else f"{mib(self.used)} MiB"
        where = ", in an ssh login" if self.is_login else ""
        return f"process {self.pid}{name} holds {size} of GPU {self.gpu.name}{where}"

    def as_json(self) -> dict[str, object]:
        held = {"gpu": self.gpu.index, "used_bytes": self.used}
        return {"pid": self.pid, "name": self.stat.name, **held, "login": self.is_login}


class Charge:
    def __init__(self, snapshot: Snapshot, uses: list[Use]) -> None:
        """`uses` are all of the job's on the node. It is over on at least one, and `use` is the worst."""
        self.snapshot, self._uses = snapshot, uses
        self.use = max((use for use in uses if use.over), key=lambda use: (use.used or 0) - (use.budget or 0))
        self.job = self.use.job
        self.pids = frozenset(pid for use in uses for pid in use.pids)

    def is_over_on_node(self) -> bool:
        """A job's uses count together, since Slurm's index can lead an obedient job to another card.

        An unknown use counts as 0, and an unknown budget as enough.
        """
        budget = total([use.budget for use in self._uses])
        busy = [use for use in self._uses if use.pids]
        excused = sum(CONTEXT_EXCESS * min(len(use.pids), MOST_EXCUSED) + use.tolerance for use in busy)
        return budget is not None and sum(use.used or 0 for use in busy) > budget + excused

    @cached_property
    def _processes(self) -> list[Process]:
        """The largest first."""
        found = [Process(pid, use) for use in self._uses for pid in use.pids]
        return sorted(found, key=lambda process: (-(process.used or 0), process.pid))

    @cached_property
    def _named(self) -> list[tuple[Process, str]]:
        """Each with a key of CAUSES."""
        named = self._processes[:MOST_NAMED]
        found = causes.of({process.pid: process.use for process in named})
        return [(process, found[process.pid]) for process in named]

    def log_lines(self) -> list[str]:
        return [
            f"event=process job={self.job.id} gpu={process.gpu.name} pid={process.pid} "
            f"name={word(process.stat.name)} used={mib(process.used)}M cause={cause}"
            for process, cause in self._named
        ]

    @property
    def complaint(self) -> str:
        gpu, use = self.use.gpu, self.use
        start = f"job {use.job.id} uses {mib(use.used)} MiB of GPU {gpu.name} on {word(self.snapshot.node)}"
        if not use.budget:
            return (
                f"{start}, of which it holds no shard; keep CUDA_VISIBLE_DEVICES as Slurm set it, "
                "and if you did, ask the admin to run `shardguard check` there"
            )
        return f"{start}, over its budget of {use.budget // MIB} MiB ({use.shards} of {gpu.shards} shards)"

    def message(self, first_line: str) -> str:
        lines = [f"shardguard: {first_line}"]
        lines += [f"{process}{causes.CAUSES[cause]}" for process, cause in self._named]
        if len(self._processes) > MOST_NAMED:
            lines.append(f"and {len(self._processes) - MOST_NAMED} more")
        return "\n  ".join(lines)

    def tell_logins(self, message: str) -> None:
        """Slurm notifies srun, salloc or the batch script, and never a login. This writes to its terminal.

        Only a pseudo-terminal of the job's user is written to. One that is full or stopped is not waited for.
        """
        flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW
        for device in {process.stat.terminal & 0xFFFFFFFF for process in self._processes if process.is_login}:
            if os.major(device) == PTS_MAJOR:
                path = f"/dev/pts/{os.minor(device)}"
                with contextlib.suppress(OSError), open(os.open(path, flags), "wb", buffering=0) as terminal:
                    if os.fstat(terminal.fileno()).st_uid == self.job.uid:
                        terminal.write(f"\n{message}\n".replace("\n", "\r\n").encode("utf-8", "replace"))

    def event(self, kind: str, message: str, cancel_after: float | None) -> dict[str, object]:
        return {
            "event": kind,
            "time": self.snapshot.time,
            "node": self.snapshot.node,
            "job": self.job.id,
            **{key: getattr(self.job, key) for key in ("user", "uid", "name", "account", "partition")},
            "policy": self.use.policy,
            "cancel_after": cancel_after,
            "message": message,
            "gpus": [
                {"index": use.gpu.index, "used_bytes": use.used, "budget_bytes": use.budget, "over": use.over}
                for use in self._uses
            ],
            "processes": [process.as_json() for process in self._processes],
        }
