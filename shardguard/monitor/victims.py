"""The jobs that cannot get their budgets, because others on the GPU hold more than their shares."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import ShardguardError
from ..sizing.advice import CONTEXT_EXCESS
from ..slurm import processes
from ..slurm.api import Api
from ..slurm.controller import Controller
from ..state import marks
from ..text import word
from .charge import MOST_NAMED, facts, mib
from .overruns import Attempt
from .poll import Snapshot
from .usage import GpuUse, Use


def _holders(gpu: GpuUse) -> list[str]:
    """'job:7:ada:9000M' for a job that is over or has no share there, and 'pid:42:800M' for one of no job."""
    held = [(size or 0, f"pid:{pid}") for pid, size in gpu.strays.items()]
    for use in gpu.jobs.values():
        if use.pids and (use.used or 0) > (use.budget or 0):
            held.append((use.used or 0, f"job:{use.job.id}:{word(use.job.user)}"))
    return [f"{name}:{mib(size)}M" for size, name in sorted(held, reverse=True)]


def _is_victim(use: Use, snapshot: Snapshot) -> bool:
    """A process that has ended during the poll is of no job, though it may have been this one's."""
    gpu = use.gpu
    if gpu.free is None or (use.budget or 0) - (use.used or 0) <= gpu.free + CONTEXT_EXCESS:
        return False
    is_settled = all(processes.stat(pid).is_alive for pid in gpu.strays)
    return is_settled and snapshot.is_complete(use) and bool(_holders(gpu))


class Victims:
    """Each is logged once, and told once."""

    def __init__(self, controller: Controller, log: Callable[[str], None]) -> None:
        self._controller, self._log = controller, log
        self._is_told: dict[Attempt, bool] = {}  # for each that was logged. A full disk takes no mark

    def _tell(self, use: Use, node: str) -> None:
        """It names nobody, as PrivateData may require. A frozen controller gets no text to deliver late."""
        message = (
            f"shardguard: job {use.job.id} is within its budget, but GPU {use.gpu.name} on {word(node)} has "
            f"only {mib(use.gpu.free)} MiB free, because others hold more than their shares; "
            "if the job runs out of memory, tell the admin, whose log names them"
        )

        def request(api: Api) -> None:
            if (job := api.find(use.job.id)) and not job.suspended:
                api.notify(job.id, message)

        self._controller.ask(request)

    def update(self, snapshot: Snapshot) -> None:
        runs = {(job.id, job.restarts) for job in snapshot.by_job()}
        self._is_told = {run: is_told for run, is_told in self._is_told.items() if run in runs}
        is_silent = "controller" in snapshot.problems
        for use in (use for use in snapshot.uses() if _is_victim(use, snapshot)):
            run, mark = (use.job.id, use.job.restarts), marks.told(use.job.id, "victim")
            if run not in self._is_told:
                self._is_told[run] = marks.age(snapshot.node_dir, mark) < marks.NEVER
                self._log(f"event=victim {facts(use)} holders={','.join(_holders(use.gpu)[:MOST_NAMED])}")
            if not (is_silent or self._is_told[run]):
                try:
                    self._tell(use, snapshot.node)
                    self._is_told[run] = True
                    marks.renew(snapshot.node_dir, mark)
                except (ShardguardError, OSError):  # the next poll tries again
                    is_silent = True
