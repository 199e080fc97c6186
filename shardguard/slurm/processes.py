"""The processes of this machine, from /proc. One that has gone reads as empty."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

REAL_UID = re.compile(rb"^Uid:\t(\d+)", re.MULTILINE)


def read(pid: int, name: str, most: int = 16384) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(most)
    except OSError:
        return b""


class Stat(NamedTuple):
    name: str = ""  # the process's own choice
    is_alive: bool = False
    parent: int = 0
    session: int = 0
    terminal: int = 0  # the device number of its controlling terminal
    started: int = 0  # which tells it from a later process with the same id


def stat(pid: int) -> Stat:
    """From '7 (a name) S 1 7 7 34816 ...', where the start is the 22nd field."""
    head, _, rest = read(pid, "stat").rpartition(b") ")
    if not head:
        return Stat()
    name, fields = os.fsdecode(head.partition(b"(")[2]), rest.split(b" ", 20)
    return Stat(name, fields[0] != b"Z", int(fields[1]), int(fields[3]), int(fields[4]), int(fields[19]))


def living() -> dict[int, Stat]:
    found = {int(name): stat(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    return {pid: process for pid, process in found.items() if process.is_alive}


def real_uid(pid: int) -> int | None:
    found = REAL_UID.search(read(pid, "status"))
    return int(found[1]) if found else None


def command_line(pid: int, uid: int) -> bytes:
    """Empty unless `uid` started it. A user's set-uid program has root's effective uid, under any title."""
    return read(pid, "cmdline") if real_uid(pid) == uid else b""
