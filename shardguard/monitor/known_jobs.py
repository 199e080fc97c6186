"""The jobs on this node, with as few requests to the controller as will do, and never for the whole queue."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable

from ..errors import ShardguardError
from ..slurm.controller import NO_SUCH_JOB, Controller
from ..slurm.job import Job
from ..slurm.owners import Owner
from ..state.job_folders import JobFolders

NEVER = float("-inf"), None  # in place of an answer


class KnownJobs:
    """Call `gather`, then `renew`, once in each poll.

    A job is known while it has a step with shards here, or a process on a GPU. Root's record serves where
    there is one. A job without one is asked about once.
    """

    def __init__(self, controller: Controller, keep: float, for_agent: bool = False) -> None:
        """The agent of every node runs this, so it asks only about shard jobs on a GPU, and never pings."""
        self.jobs: dict[int, Job] = {}
        self.problem = ""  # with this poll's requests
        self._controller = controller
        self._keep, self._for_agent = keep, for_agent
        self._stored: dict[int, Job] = {}
        self._answers: dict[Owner, tuple[float, Job | None]] = {}  # None: it does not hold the node
        self._ids_by_sluid: dict[int, int] = {}
        self._began = 0.0
        self._answered = NEVER[0]

    def id_of(self, owner: Owner) -> int:
        return owner.job_id or self._ids_by_sluid.get(owner.sluid, 0)

    def gather(self, folders: JobFolders, owners: Collection[Owner]) -> None:
        """`owners` are those of the processes on the GPUs."""
        self._began, self.problem = time.monotonic(), ""
        earlier, self._stored, hidden = self._stored, {}, set()
        for job_id in folders.ids():
            try:
                if job := folders.record(job_id):
                    self._stored[job_id] = job
            except PermissionError:
                hidden.add(Owner(job_id))  # the controller would refuse too, and count the request
        sluids = {**self._ids_by_sluid, **{job.sluid: job.id for job in self._stored.values()}}
        self._ids_by_sluid = {owner.sluid: sluids[owner.sluid] for owner in owners if owner.sluid in sluids}
        present = {Owner(self.id_of(owner)) if self.id_of(owner) else owner for owner in owners}
        with_shards = set(map(Owner, folders.ids()))
        wanted = present & with_shards if self._for_agent else present | with_shards
        present |= with_shards
        self._answers = {owner: answer for owner, answer in self._answers.items() if owner in present}
        for job in self._stored.values():
            if job.id not in earlier or earlier[job.id].restarts != job.restarts:
                self._answers.pop(Owner(job.id), None)  # it may be from before a requeue
        missing = [owner for owner in wanted - hidden if owner.job_id not in self._stored]
        unknown = [owner for owner in missing if not self._answers.get(owner, NEVER)[1]]
        self._ask(self._due(unknown, self._keep))

    def _due(self, owners: Iterable[Owner], keep: float) -> list[Owner]:
        """Those that had no answer in the `keep` seconds before this poll."""
        return [owner for owner in owners if self._answers.get(owner, NEVER)[0] + keep < self._began]

    def renew(self, ids: Collection[int], at_once: bool) -> bool:
        """Asks about these jobs, unless their answers are recent. Gives whether it has asked."""
        keep = 0 if at_once else self._keep
        owners = self._due(map(Owner, ids), keep)
        pings = not self._for_agent and self._answered + keep < self._began  # so that an outage shows
        self._ask(owners, pings)
        return bool(owners)

    def are_fresh(self, ids: Collection[int]) -> bool:
        """Whether the controller has answered in this very poll, and on each of these jobs."""
        return self._answered >= self._began and not self._due(map(Owner, ids), 0)

    def _ask(self, owners: list[Owner], or_ping: bool = False) -> None:
        """After one failure, the poll's other requests wait for the next poll."""
        if (owners or or_ping) and not self.problem:
            try:
                found = self._controller.find(owners or [Owner(NO_SUCH_JOB)])
                self._answered = time.monotonic()
            except (ShardguardError, OSError) as error:
                found, self.problem, self._answered = [], str(error), NEVER[0]
            for owner, job in zip(owners, found):
                if job:
                    job.following(self._stored.get(job.id)).following(self.jobs.get(job.id))
                    self._ids_by_sluid[owner.sluid] = job.id
                self._answers[Owner(job.id) if job else owner] = self._answered, job
        answered = {owner.job_id: job for owner, (_, job) in self._answers.items()}
        self.jobs = {id: job for id, job in {**self._stored, **answered}.items() if job}
