"""A process's job: by its cgroup, or else by its slurmstepd ancestor. Never by its variables."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import processes

# 4:freezer:/slurm/uid_1000/job_7/step_0                                     cgroup v1; or slurm_NODE
# 0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0             v2; or NODE_slurmstepd.scope
# 0::/system.slice/slurmstepd.scope/s8G5M22WGXB100/step_0/user/task_0        from 26.05: the SLUID
CGROUP = re.compile(
    rb"/(?:slurm(?:_[^/]+)?/uid_\d+|[^/]*slurmstepd[^/]*\.scope)/(?:job_(\d{1,10})|s([0-9A-HJKMNP-TV-Z]{13}))(?:/|$)"
)
# Users can name cgroups as they like below their own systemd.
DELEGATED = re.compile(rb"/user\.slice(?:/|$)|/user@")
SLUID_DIGITS = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ"
TITLE = re.compile(rb"slurmstepd[\w-]*: \[(\d{1,10})\.")  # slurmstepd: [7.batch]
DEEPEST = 4096


class Owner(NamedTuple):
    """One of the two is 0."""

    job_id: int
    sluid: int = 0


def from_cgroups(text: bytes) -> Owner | None:
    """`text` is a process's /proc/PID/cgroup."""
    for line in text.split(b"\n") if b"slurm" in text else ():
        found = CGROUP.search(line)
        if found and not DELEGATED.search(line, 0, found.start()):
            sluid = 0
            for digit in found[2] or b"":
                sluid = sluid << 5 | SLUID_DIGITS.index(digit)
            return Owner(int(found[1] or 0), sluid)
    return None


class Owners:
    """A process stays its job's for as long as it is asked about, even if it then leaves its parent."""

    def __init__(self, daemon_uid: int) -> None:
        self._daemon_uid = daemon_uid
        self._known: dict[int, tuple[int, Owner]] = {}

    def of(self, pids: Iterable[int]) -> dict[int, Owner]:
        """Leaves out the processes of no job, and those that have gone."""
        before, self._known = self._known, {}
        stat = functools.cache(processes.stat)  # many processes have the same ancestors
        for pid in pids:
            if pid in before and before[pid][0] == stat(pid).started:
                self._known[pid] = before[pid]
            elif owner := from_cgroups(processes.read(pid, "cgroup")) or self._from_ancestors(pid, stat):
                self._known[pid] = stat(pid).started, owner
        return {pid: owner for pid, (_, owner) in self._known.items()}

    def _from_ancestors(self, pid: int, stat: Callable[[int], processes.Stat]) -> Owner | None:
        """As proctrack/linuxproc does it. The outermost slurmstepd counts: all below it is the job's own."""
        chain = [pid]
        while stat(chain[-1]).parent and len(chain) < DEEPEST:
            chain.append(stat(chain[-1]).parent)
        for stepd in (pid for pid in reversed(chain) if stat(pid).name.startswith("slurmstepd")):
            if title := TITLE.match(processes.command_line(stepd, self._daemon_uid)):
                return Owner(int(title[1]))
        return None
