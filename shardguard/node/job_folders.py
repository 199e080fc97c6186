"""Reads STATE_DIR/NODE/jobs/JOB: each running step's `--shardguard` value, and the ledger's path."""

from __future__ import annotations

import os

from .. import option
from .state import is_protected


class JobFolders:
    """The jobs that have a folder when this object is made."""

    def __init__(self, state_dir: str, node: str, daemon_uid: int) -> None:
        self._folder = f"{state_dir}/{node}/jobs"
        self._daemon_uid = daemon_uid
        self._jobs: set[str] = set()
        try:
            # The plugin records nothing in folders that others can write to.
            if self._is_roots(f"{state_dir}/{node}") and self._is_roots(self._folder):
                self._jobs = set(os.listdir(self._folder))
        except OSError:
            pass

    def _is_roots(self, path: str) -> bool:
        return is_protected(os.stat(path), self._daemon_uid)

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
