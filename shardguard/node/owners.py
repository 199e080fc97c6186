"""A process's job: by its cgroup, or else by its slurmstepd ancestor. Never by its variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..slurm.cgroups import Owner, from_cgroups

TITLE = re.compile(rb"slurmstepd[\w-]*: \[(\d{1,10})\.")  # slurmstepd: [7.batch]
REAL_UID = re.compile(rb"^Uid:\t(\d+)", re.MULTILINE)
DEEPEST = 4096


def _read(pid: int, name: str) -> bytes:
    """Empty for a process that has gone."""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 16384)
        finally:
            os.close(fd)
    except OSError:
        return b""


class Process(NamedTuple):
    name: bytes
    parent: int
    started: bytes  # which tells it from a later process with the same id

    @classmethod
    def read(cls, pid: int) -> Process:
        """From '7 (a name) S 1 ...', where the start is the 22nd field."""
        head, _, rest = _read(pid, "stat").rpartition(b") ")
        fields = rest.split(b" ", 20)
        return cls(head.partition(b"(")[2], int(fields[1]), fields[19]) if head else cls(b"", 0, b"")


class Owners:
    """A process stays its job's for as long as it is asked about, even if it then leaves its parent."""

    def __init__(self, daemon_uid: int) -> None:
        self._daemon_uid = daemon_uid
        self._known: dict[int, tuple[bytes, Owner]] = {}

    def of(self, pids: Iterable[int]) -> dict[int, Owner]:
        """Leaves out the processes of no job, and those that have gone."""
        before, self._known = self._known, {}
        above: dict[int, Owner | None] = {0: None}
        for pid in pids:
            process = Process.read(pid)
            if pid in before and before[pid][0] == process.started:
                self._known[pid] = before[pid]
            elif owner := from_cgroups(_read(pid, "cgroup")) or self._from_ancestors(pid, process, above):
                self._known[pid] = process.started, owner
        return {pid: owner for pid, (_, owner) in self._known.items()}

    def _stepd(self, pid: int) -> Owner | None:
        # The real uid, since a user's set-uid program has root's effective one, under any title.
        uid = REAL_UID.search(_read(pid, "status"))
        title = TITLE.match(_read(pid, "cmdline")) if uid and int(uid[1]) == self._daemon_uid else None
        return Owner(int(title[1])) if title else None

    def _from_ancestors(self, pid: int, process: Process, above: dict[int, Owner | None]) -> Owner | None:
        """As proctrack/linuxproc does it. The outermost slurmstepd counts: all below it is the job's own."""
        chain = [(pid, process)]
        while process.parent not in above and len(chain) < DEEPEST:
            pid, process = process.parent, Process.read(process.parent)
            chain.append((pid, process))
        owner = above.get(process.parent)
        for pid, process in reversed(chain):
            owner = above[pid] = owner or (
                self._stepd(pid) if process.name.startswith(b"slurmstepd") else None
            )
        return owner
