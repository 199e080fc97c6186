"""What `watch` has against one job in one poll, as text for its owner and as JSON for the site."""

from __future__ import annotations

from functools import cached_property

from ..plan import MIB
from ..text import word
from .poll import Snapshot
from .processes import Process
from .usage import GpuUse, Use

MOST_NAMED = 8  # processes in a message


def _mib(size: int | None) -> int:
    return -(-(size or 0) // MIB)


def facts(gpu: GpuUse, use: Use) -> str:
    """The words of a log line."""
    job = use.job
    return (
        f"job={job.id} user={word(job.user)} name={word(job.name)} gpu={gpu.name} "
        f"used={_mib(use.used)}M budget={(use.budget or 0) // MIB}M policy={use.policy}"
    )


def _line(process: Process) -> str:
    name = f" ({word(process.name)})" if process.name else ""
    size = "memory" if process.used is None else f"{_mib(process.used)} MiB"
    where = ", in an ssh login" * process.is_login
    return f"  process {process.pid}{name} holds {size} of GPU {process.gpu}{where}"


class Charge:
    def __init__(self, snapshot: Snapshot, uses: list[tuple[GpuUse, Use]]) -> None:
        """`uses` are all of the job's on the node. It is over on at least one of them."""
        self._snapshot, self._uses = snapshot, uses
        over = [(gpu, use) for gpu, use in uses if use.over]
        self.gpu, self.use = max(over, key=lambda pair: (pair[1].used or 0) - (pair[1].budget or 0))
        self.job = self.use.job
        self.pids = frozenset(pid for _, use in uses for pid in use.pids)

    @cached_property
    def processes(self) -> list[Process]:
        """The largest first."""
        found = [
            Process.read(pid, gpu.name, used) for gpu, use in self._uses for pid, used in use.pids.items()
        ]
        return sorted(found, key=lambda process: (-(process.used or 0), process.pid))

    @property
    def complaint(self) -> str:
        gpu, use = self.gpu, self.use
        start = f"job {use.job.id} uses {_mib(use.used)} MiB of GPU {gpu.name} on {word(self._snapshot.node)}"
        if not use.budget:
            return (
                f"{start}, of which it holds no shard; keep CUDA_VISIBLE_DEVICES as Slurm set it, "
                "and if you did, ask the admin to run `shardguard check` there"
            )
        return f"{start}, over its budget of {use.budget // MIB} MiB ({use.shards} of {gpu.shards} shards)"

    def message(self, first_line: str) -> str:
        more = len(self.processes) - MOST_NAMED
        named = [*map(_line, self.processes[:MOST_NAMED]), *[f"  and {more} more"] * (more > 0)]
        return "\n".join([f"shardguard: {first_line}", *named])

    def event(self, kind: str, message: str, cancel_after: float | None) -> dict[str, object]:
        job, indices = self.job, {gpu.name: gpu.index for gpu, _ in self._uses}
        return {
            "event": kind,
            "time": self._snapshot.time,
            "node": self._snapshot.node,
            "job": job.id,
            **{key: getattr(job, key) for key in ("user", "uid", "name", "account", "partition")},
            "policy": self.use.policy,
            "cancel_after": cancel_after,
            "message": message,
            "gpus": [
                {"index": gpu.index, "used_bytes": use.used, "budget_bytes": use.budget, "over": use.over}
                for gpu, use in self._uses
            ],
            "processes": [
                {
                    "pid": p.pid,
                    "name": p.name,
                    "gpu": indices[p.gpu],
                    "used_bytes": p.used,
                    "login": p.is_login,
                }
                for p in self.processes
            ],
        }
