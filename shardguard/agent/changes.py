"""When the agent reads Slurm's configuration and the installation again. They may be on a shared filesystem.

inotify reports a change that this machine makes. One that another machine makes is looked for at intervals.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Iterable
from pathlib import Path

INTERVAL = 60.0  # seconds
IN_ANY_CHANGE = 0xFCC  # ATTRIB, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF, MOVE_SELF


class Changes:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)  # if -1, the intervals remain
        self._watches = {-1}
        self._due = 0.0

    def watch(self, folders: Iterable[Path]) -> None:
        """A folder that is new here may have changed since the caller read it, so that counts as a change."""
        watches = {self._libc.inotify_add_watch(self._events, bytes(path), IN_ANY_CHANGE) for path in folders}
        self._due = time.monotonic() + INTERVAL if watches <= self._watches else 0.0
        self._watches = {-1, *watches}

    def are_likely(self) -> bool:
        """Since the last `watch`. It touches no filesystem."""
        with contextlib.suppress(OSError):
            while os.read(self._events, 1 << 16):
                self._due = 0.0
        return time.monotonic() >= self._due
