"""The parent of a sandbox's daemons, and the heir of all that they start.

For each line of JSON on its input it starts a daemon and prints the id. When the input ends, because the
owner has finished or has been killed, it ends every descendant and removes the folder.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import sys
import time
from subprocess import DEVNULL, Popen

from ..slurm import processes

PR_SET_CHILD_SUBREAPER = 36


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, process in processes.living().items():
        children.setdefault(process.parent, []).append(pid)
    found = list(children.get(ancestor, []))
    for pid in found:
        found += children.get(pid, [])
    return found


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def end_descendants(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while (pids := descendants(os.getpid())) and time.monotonic() < deadline:
        kill(pids)
        time.sleep(0.005)


def reap(*_: object) -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main(folder: str) -> None:
    adopt_orphans()
    signal.signal(signal.SIGCHLD, reap)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        for command, env, path in map(json.loads, sys.stdin):
            with open(path, "ab") as log:
                daemon = Popen(command, stdin=DEVNULL, stdout=log, stderr=log, env=env, cwd=folder)
            print(daemon.pid, flush=True)
    finally:
        end_descendants(10)
        reap()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
