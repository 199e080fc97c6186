"""Reads STATE_DIR/NODE/jobs/JOB: the job's record, each step's `--shardguard`, and the ledger's path."""

from __future__ import annotations

import contextlib
import os

from .. import option
from ..sizes import is_count
from ..slurm.api import user_name
from ..slurm.job import Job
from ..slurm.owners import Owner
from . import records
from .job_state import is_protected


class JobFolders:
    """The jobs that have a folder when this object is made."""

    def __init__(self, state_dir: str, node: str, daemon_uid: int) -> None:
        self._folder = f"{state_dir}/{node}/jobs"
        self._daemon_uid = daemon_uid
        self._jobs: set[str] = set()
        with contextlib.suppress(OSError):
            # The plugin records nothing in folders that others can write to.
            if self._is_roots(f"{state_dir}/{node}") and self._is_roots(self._folder):
                self._jobs = set(os.listdir(self._folder))

    def _is_roots(self, path: str) -> bool:
        return is_protected(os.stat(path), self._daemon_uid)

    def ids(self) -> list[int]:
        """The jobs that have a step with shards on the node."""
        return [int(name) for name in self._jobs if is_count(name)]

    def record(self, job_id: int) -> Job | None:
        """What the controller told root at the job's first step. Raises PermissionError under PrivateData."""
        if str(job_id) not in self._jobs:
            return None
        path = f"{self._folder}/{job_id}/record"
        try:
            job = records.read(path) if self._is_roots(path) else None
        except PermissionError:
            raise
        except OSError:
            return None
        if job and job.lacks_user_name:  # the launch could not wait for it
            job.user = user_name(job.uid)
        return job if job and job.id == job_id else None

    def record_of(self, owner: Owner) -> Job | None:
        """The same for a cgroup's owner, and None for a record that is not this user's to read."""
        for job_id in self.ids() if owner.sluid else [owner.job_id]:
            with contextlib.suppress(PermissionError):
                if (job := self.record(job_id)) and owner.sluid in (0, job.sluid):
                    return job
        return None

    def ledger(self, job_id: int) -> str:
        path = f"{self._folder}/{job_id}/ledger"
        return path if os.path.exists(path) else ""

    def options(self, job_id: int) -> dict[str, str] | None:
        """The value by step, for the steps that were given one. None where that cannot be told."""
        if str(job_id) not in self._jobs:
            return None  # every shard step makes its job's folder, so the record is lost
        folder, found = f"{self._folder}/{job_id}", {}
        try:
            for name in os.listdir(folder):
                if name.endswith(".option"):
                    with open(f"{folder}/{name}", errors="replace") as file:
                        value = file.read(option.LONGEST + 1).strip()
                    if not (option.parse(value) and self._is_roots(folder) and self._is_roots(file.name)):
                        return None  # such as an empty one, on a full disk
                    found[name.removesuffix(".option")] = value
        except OSError:
            return None  # a step ended just now
        return found
