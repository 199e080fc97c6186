"""Starts the agent, and starts it again when it ends or hangs. spank/slurmd.c executes this file, as root:

    supervisor.py STATE_DIR SLURMD_PROGRAM SLURMD_ARGUMENTS...

Its input ends when slurmd does. It imports nothing of shardguard's, so it outlasts a broken installation.

The agent's input is a socket. On it the agent writes a byte at a time: the most seconds that may pass before
the next one. It is sent a byte when slurmd has ended. Its exit status 0 means that the node has no shards.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import syslog
import time
from pathlib import Path

NAME = "shardguard-tend"
AGENT = "import sys; sys.path.insert(0, sys.argv[1]); from shardguard.agent import agent; agent.main()"
SLURMD = 0  # the descriptor
FIRST_PATIENCE, LAST_PATIENCE, LONGEST_PAUSE, RESTART = 255, 2, 64, 2  # seconds


def _has_input(file: int | socket.socket, seconds: float) -> bool:
    return bool(select.select([file], [], [], seconds)[0])


def _outwait_restart(group: int) -> None:
    """A reconfiguring slurmd 24.11 in a container moves its cgroup's processes, and exits if one ends."""
    if os.path.exists("/sys/fs/cgroup/cgroup.type"):  # which the machine's root cgroup lacks
        os.killpg(group, signal.SIGSTOP)  # or it would compete with the next agent
        time.sleep(RESTART)
        os.killpg(group, signal.SIGCONT)


def _hangs(agent: socket.socket, group: int) -> bool:
    """Returns once the agent or slurmd has ended, or the agent has missed a heartbeat."""
    patience = FIRST_PATIENCE
    while ready := select.select([SLURMD, agent.fileno()], [], [], patience)[0]:
        if SLURMD in ready:
            with contextlib.suppress(OSError):
                _outwait_restart(group)
                agent.send(b"\0")
                while _has_input(agent, LAST_PATIENCE) and agent.recv(4096):
                    pass  # it may be removing the folder of its `slurmd -G`
            return False
        if not (beats := agent.recv(4096)):
            return False
        patience = beats[-1]
    return True


def _run_agent() -> str:
    """Gives the agent's failure, or "" if it has no work on this node."""
    command = [sys.executable, "-I", "-B", "-c", AGENT, str(Path(__file__).parents[2]), *sys.argv[1:]]
    ours, theirs = socket.socketpair()
    with ours, theirs, open(os.memfd_create("errors"), "r+", errors="replace") as errors:
        agent = subprocess.Popen(command, stdin=theirs.fileno(), stderr=errors, start_new_session=True)
        theirs.close()
        hangs = _hangs(ours, agent.pid)
        os.killpg(agent.pid, signal.SIGKILL)  # before it is reaped, while the id is still its own
        if hangs:
            return "it missed its heartbeat"
        status = agent.wait(LAST_PATIENCE)
        if status < 0:
            return f"it got signal {-status}"
        errors.seek(0)
        return (errors.read().strip().rpartition("\n")[2] or f"it ended with {status}") if status else ""


def main() -> None:
    os.dup2(1, 2)  # /dev/null: whoever started slurmd may be waiting for the end of its output
    syslog.openlog("shardguard", syslog.LOG_PID, syslog.LOG_DAEMON)
    Path("/proc/self/comm").write_text(NAME)
    pause = 0
    while not _has_input(SLURMD, pause):
        since = time.monotonic()
        try:
            failure = _run_agent()
        except (OSError, subprocess.TimeoutExpired) as error:
            failure = str(error)
        if not failure or _has_input(SLURMD, 0):
            return
        pause = min(2 * pause, LONGEST_PAUSE) if time.monotonic() - since < pause else 1
        syslog.syslog(syslog.LOG_ERR, f"the agent has stopped, and starts again in {pause} s: {failure}")


if __name__ == "__main__":
    main()
