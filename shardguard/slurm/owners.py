"""A process's job: by its cgroup, or else by its slurmstepd ancestor. Never by its variables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from . import processes
from .cgroups import Owner, from_cgroups

TITLE = re.compile(rb"slurmstepd[\w-]*: \[(\d{1,10})\.")  # slurmstepd: [7.batch]
DEEPEST = 4096


class Owners:
    """A process stays its job's for as long as it is asked about, even if it then leaves its parent."""

    def __init__(self, daemon_uid: int) -> None:
        self._daemon_uid = daemon_uid
        self._known: dict[int, tuple[int, Owner]] = {}

    def of(self, pids: Iterable[int]) -> dict[int, Owner]:
        """Leaves out the processes of no job, and those that have gone."""
        before, self._known = self._known, {}
        above: dict[int, Owner | None] = {0: None}
        for pid in pids:
            process = processes.stat(pid)
            if pid in before and before[pid][0] == process.started:
                self._known[pid] = before[pid]
                continue
            owner = from_cgroups(processes.read(pid, "cgroup")) or self._from_ancestors(pid, process, above)
            if owner:
                self._known[pid] = process.started, owner
        return {pid: owner for pid, (_, owner) in self._known.items()}

    def _stepd(self, pid: int) -> Owner | None:
        title = TITLE.match(processes.command_line(pid, self._daemon_uid))
        return Owner(int(title[1])) if title else None

    def _from_ancestors(
        self, pid: int, process: processes.Stat, above: dict[int, Owner | None]
    ) -> Owner | None:
        """As proctrack/linuxproc does it. The outermost slurmstepd counts: all below it is the job's own."""
        chain = [(pid, process)]
        while process.parent not in above and len(chain) < DEEPEST:
            pid, process = process.parent, processes.stat(process.parent)
            chain.append((pid, process))
        owner = above.get(process.parent)
        for pid, process in reversed(chain):
            owner = above[pid] = owner or (
                self._stepd(pid) if process.name.startswith("slurmstepd") else None
            )
        return owner
