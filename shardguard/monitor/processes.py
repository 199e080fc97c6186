"""What a warning says of a job's processes, and how it reaches those of an ssh login."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

from ..slurm.processes import read, stat

PTS_MAJOR = 136


class Process(NamedTuple):
    pid: int
    gpu: str
    used: int | None
    name: str  # the process's own choice; "" once it has gone
    is_login: bool  # whether it is in the job's extern step, where pam_slurm_adopt puts a login
    terminal: int  # the device number of its controlling terminal, or 0

    @classmethod
    def read(cls, pid: int, gpu: str, used: int | None) -> Process:
        now = stat(pid)
        return cls(pid, gpu, used, now.name, b"/step_extern" in read(pid, "cgroup"), now.terminal)


def tell_logins(processes: Iterable[Process], uid: int, message: str) -> None:
    """Slurm notifies srun, salloc or the batch script, and never a login. This writes to its terminal.

    Only a pseudo-terminal that `uid` owns is written to. One that is full or stopped is not waited for.
    """
    for device in {process.terminal & 0xFFFFFFFF for process in processes if process.is_login}:
        if os.major(device) != PTS_MAJOR:
            continue
        with contextlib.suppress(OSError):
            flags = os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK | os.O_NOFOLLOW
            fd = os.open(f"/dev/pts/{os.minor(device)}", flags)
            try:
                if os.fstat(fd).st_uid == uid:
                    os.write(fd, f"\n{message}\n".replace("\n", "\r\n").encode("utf-8", "replace"))
            finally:
                os.close(fd)
