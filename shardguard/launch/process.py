"""The course of a policy process, whether the agent had it waiting or slurmstepd has embedded it.

It starts as root, and becomes the job's user before it reads a task's environment or the job's ledger.
"""

from __future__ import annotations

import posix
import sys
import time

from ..state.job_state import attempt
from . import beginning, descriptors, ending, query
from .facts import Channels, Facts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def _become_user(facts: Facts, channels: Channels, as_user: Callable[[], None]) -> None:
    for fd in {channels.mailbox, channels.node_dir} - {-1}:
        posix.close(fd)
    if posix.geteuid() == 0:
        posix.setgroups(facts.groups)
        posix.setresgid(facts.gid, facts.gid, facts.gid)
    posix.setresuid(facts.uid, facts.uid, facts.uid)
    as_user()  # it hides this process's memory, and loads the rest of the bundle


def _outlast(task: int) -> None:
    """Keeps the task's terminal open for the receipt. slurmstepd then ends this process.

    Slurm waits a minute for a terminal that stays open, and may skip the hook that would end this process.
    """
    while attempt(posix.kill, task, 0):
        time.sleep(1)
    time.sleep(1)


def _answer_tasks(facts: Facts, channels: Channels, answer: Callable[[int], None]) -> None:
    task_with_terminal = 0
    for _ in range(facts.step.tasks):
        query.set_alarm(0)  # a task may be long in coming: another plugin may be fetching its container
        pid, fds = descriptors.receive(channels.tasks)
        if not fds:  # slurmstepd and its tasks have gone
            return
        query.set_alarm(facts.timeout)
        answer(fds[0])
        posix.close(fds[0])
        if fds[1:] and facts.has_shards and not facts.node_dir_errno:  # as `has_state` in spank/stepd.c
            task_with_terminal = int.from_bytes(pid, sys.byteorder)
        elif fds[1:]:
            posix.close(fds[1])
    query.set_alarm(0)
    if task_with_terminal:
        _outlast(task_with_terminal)


def serve(
    library: str,
    data: bytes,
    fds: tuple[int, ...],
    as_user: Callable[[], None],
    reserve: Callable[[int, int], int],
) -> None:
    """The last two are functions of spank/embed.c."""
    facts, channels = Facts(data), Channels(*fds)
    posix.umask(0o022)
    if facts.has_ended:
        ending.end(facts, channels, lambda: _become_user(facts, channels, as_user))
        return
    query.set_alarm(facts.timeout)
    prepared = beginning.Prepared("", "", lambda: (None, ""))
    if facts.has_shards:
        prepared = beginning.prepare(facts, channels, reserve)
    _become_user(facts, channels, as_user)
    from .server import Server

    _answer_tasks(facts, channels, Server(library, facts, prepared).answer)
