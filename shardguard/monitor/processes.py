"""What a warning says of a job's processes, and how it reaches those of an ssh login."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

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
        """From '7 (a name) S 1 7 7 34816 ...', where the terminal is the 7th field."""
        try:
            head, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")
            is_login = b"/step_extern" in Path(f"/proc/{pid}/cgroup").read_bytes()
            return cls(pid, gpu, used, os.fsdecode(head.partition(b"(")[2]), is_login, int(rest.split()[4]))
        except (OSError, IndexError):
            return cls(pid, gpu, used, "", False, 0)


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
