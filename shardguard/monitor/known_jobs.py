"""The jobs on this node, with as few requests to the controller as will do, and never for the whole queue."""

from __future__ import annotations

import time
from collections.abc import Collection

from ..errors import ShardguardError
from ..slurm.controller import Controller
from ..slurm.job import Job
from ..slurm.owners import Owner
from ..state.job_folders import JobFolders


class KnownJobs:
    """Call `gather`, then `renew`, once in each poll.

    A job is known while it has a step with shards here, or a process on a GPU. Root's record serves where
    there is one. A job without one is asked about once.
    """

    def __init__(self, controller: Controller, keep: float) -> None:
        self.jobs: dict[int, Job] = {}
        self.problem = ""  # with this poll's requests
        self._controller = controller
        self._keep = keep
        self._stored: dict[int, Job] = {}
        self._answers: dict[Owner, tuple[float, Job | None]] = {}  # None: it does not hold the node
        self._ids_by_sluid: dict[int, int] = {}
        self._began = 0.0
        self._answered = float("-inf")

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
        present.update(map(Owner, folders.ids()))
        self._answers = {owner: answer for owner, answer in self._answers.items() if owner in present}
        for job in self._stored.values():
            if job.id not in earlier or earlier[job.id].restarts != job.restarts:
                self._answers.pop(Owner(job.id), None)  # it may be from before a requeue
        missing = (owner for owner in present - hidden if owner.job_id not in self._stored)
        self._ask([owner for owner in missing if self._is_unknown(owner)])

    def _is_unknown(self, owner: Owner) -> bool:
        return owner not in self._answers or (not self._answers[owner][1] and self._is_old(owner))

    def _is_old(self, owner: Owner) -> bool:
        return owner not in self._answers or self._answers[owner][0] + self._keep < self._began

    def renew(self, ids: Collection[int], at_once: bool) -> bool:
        """Asks about these jobs, unless their answers are recent. Gives whether it has asked."""
        owners = [
            Owner(id) for id in ids if (not self.are_fresh([id]) if at_once else self._is_old(Owner(id)))
        ]
        self._ask(owners)
        if self._answered + (0 if at_once else self._keep) < self._began:
            self._ask([], ping=True)  # so that an outage shows
        return bool(owners)

    def are_fresh(self, ids: Collection[int]) -> bool:
        """Whether the controller has answered in this very poll, and on each of these jobs."""
        times = [self._answers.get(Owner(id), (float("-inf"),))[0] for id in ids]
        return min([self._answered, *times]) >= self._began

    def _ask(self, owners: list[Owner], ping: bool = False) -> None:
        """After one failure, the poll's other requests wait for the next poll."""
        try:
            if owners and not self.problem:
                self._note(owners, self._controller.find(owners))
            elif ping and not self.problem:
                self._controller.ping()
                self._answered = time.monotonic()
        except (ShardguardError, OSError) as error:
            self.problem, self._answered = str(error), float("-inf")
        answered = {owner.job_id: job for owner, (_, job) in self._answers.items()}
        self.jobs = {id: job for id, job in {**self._stored, **answered}.items() if job}

    def _note(self, owners: list[Owner], found: list[Job | None]) -> None:
        self._answered = time.monotonic()
        for owner, job in zip(owners, found):
            if job:
                job.following(self._stored.get(job.id)).following(self.jobs.get(job.id))
                self._ids_by_sluid[owner.sluid] = job.id
            self._answers[Owner(job.id) if job else owner] = self._answered, job
