"""The agent's child that reads the cards, while a shard job runs and `watch` does not.

It keeps NVML open, which can take seconds to start. Its alarm ends it if a driver or /proc hangs.
"""

from __future__ import annotations

import gc
import os
import signal
import syslog
import time
from pathlib import Path

from ..errors import ShardguardError
from ..gpus.helper import Helper
from ..slurm.site import Site
from ..state import marks
from ..state.job_folders import JobFolders
from ..text import plain
from .keeper import Backoff

NAME = "shardguard-read"
HANGS_AFTER = 60  # seconds, as are the others
CONTROLLER_TIMEOUT = 4.0
WATCH_LAPSES = 5.0


def _jobs_to_read(state_dir: str, node: str) -> set[int]:
    is_watched = marks.age(f"{state_dir}/{node}", marks.WATCHED) < WATCH_LAPSES
    return set() if is_watched else set(JobFolders(state_dir, node, os.geteuid()).ids())


def _read(state_dir: str, node: str) -> None:
    from ..monitor import overruns, poll, service  # an idle agent is smaller without them

    def log(line: str) -> None:
        syslog.syslog(syslog.LOG_WARNING, f"node {node}: {plain(line)}")

    syslog.closelog()  # the helper has closed its socket
    syslog.openlog("shardguard", syslog.LOG_PID, syslog.LOG_DAEMON)
    Path("/proc/self/comm").write_text(NAME)
    gc.freeze()  # the agent's objects, whose descriptors are closed too
    gc.enable()
    poller = poll.Poller(Site(None, CONTROLLER_TIMEOUT), node, keep_jobs=60, for_agent=True)
    monitor = service.Service(poller, overruns.Overruns(poller.controller, None, log), log)
    while jobs := _jobs_to_read(state_dir, node):
        signal.alarm(HANGS_AFTER)
        if monitor.is_due(jobs):
            monitor.step()
        time.sleep(monitor.look_again_in())


class Reader(Helper):
    def __init__(self) -> None:
        super().__init__("the reader", HANGS_AFTER)
        self._retry = Backoff(due=0)

    def tend(self, state_dir: str, node: str) -> str:
        """It never waits. Gives the reader's failure, if any, after which it tries less and less often."""
        try:
            if self.answers and self.has_ended():
                self.result()
                self._retry.after(0)
            if not self.answers and _jobs_to_read(state_dir, node) and self._retry.take():
                self.start(lambda: _read(state_dir, node))
        except (ShardguardError, OSError) as error:
            self._retry.later()
            return str(error)
        return ""
