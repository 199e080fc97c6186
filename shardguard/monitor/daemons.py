"""The jobs of GPU processes that have left their parents, where Slurm has no cgroup that would tell.

Such a process is a job's if it runs as the job's user, and has the job's ledger or a step's session.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

from ..gpus.helper import Helper, NoAnswer
from ..slurm import processes
from ..slurm.owners import Owner, Owners
from ..state.job_folders import JobFolders

LEDGER = re.compile(rb"/jobs/(\d{1,10})/ledger\b")  # in /proc/PID/maps
PROC_TIMEOUT = 3.0  # seconds; that file blocks while its process waits for a driver or a file server


def _search(pids: Collection[int], folders: JobFolders, daemon_uid: int) -> dict[int, Owner]:
    sessions = {pid: stat.session for pid, stat in processes.living().items() if stat.session > 1}
    wanted = {sessions.get(pid) for pid in pids}
    relatives = Owners(daemon_uid).of(pid for pid in sessions if sessions[pid] in wanted)
    by_session = {sessions[pid]: owner for pid, owner in relatives.items()}
    found = {}
    for pid in pids:
        ledger = LEDGER.search(processes.read(pid, "maps", -1))
        owner = Owner(int(ledger[1])) if ledger else by_session.get(sessions.get(pid, 0))
        job = folders.record_of(owner) if owner else None
        if job and job.uid == processes.real_uid(pid):
            found[pid] = Owner(job.id)
    return found


class Daemons:
    def __init__(self, daemon_uid: int) -> None:
        self._daemon_uid = daemon_uid
        self._helper = Helper("/proc", PROC_TIMEOUT)
        self._known: dict[tuple[int, int], Owner | None] = {}  # by a process's id and start
        self.unplaced: dict[int, int | None] = {}  # the others' users; None in another PID namespace

    def of(self, pids: Collection[int], folders: JobFolders) -> dict[int, Owner]:
        """Each process is searched for once."""
        keys = {(pid, stat.started if (stat := processes.stat(pid)).is_alive else 0) for pid in pids}
        new, found = {pid for pid, _ in keys - self._known.keys()}, {}
        if new and folders.ids():
            with contextlib.suppress(NoAnswer, OSError):
                found = self._helper.call(lambda: _search(new, folders, self._daemon_uid))
        self._known = {key: self._known.get(key) or found.get(key[0]) for key in keys}
        # A new zombie, or one that /proc lacks, has most likely just ended.
        left = [pid for (pid, start), owner in self._known.items() if not owner and (start or pid not in new)]
        self.unplaced = {pid: processes.real_uid(pid) for pid in left}
        return {pid: owner for (pid, _), owner in self._known.items() if owner}
