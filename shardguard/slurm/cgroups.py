"""The job that a cgroup's name stands for."""

from __future__ import annotations

import re
from typing import NamedTuple

# 4:freezer:/slurm/uid_1000/job_7/step_0                                     cgroup v1; or slurm_NODE
# 0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0             v2; or NODE_slurmstepd.scope
# 0::/system.slice/slurmstepd.scope/s8G5M22WGXB100/step_0/user/task_0        from 26.05: the SLUID
CGROUP = re.compile(
    rb"/(?:slurm(?:_[^/]+)?/uid_\d+|[^/]*slurmstepd[^/]*\.scope)/(?:job_(\d{1,10})|s([0-9A-HJKMNP-TV-Z]{13}))(?:/|$)"
)
# Users can name cgroups as they like below their own systemd.
DELEGATED = re.compile(rb"/user\.slice(?:/|$)|/user@")
SLUID_DIGITS = b"0123456789ABCDEFGHJKMNPQRSTVWXYZ"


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
