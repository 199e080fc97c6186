"""The course of a policy process, whether the agent had it waiting or slurmstepd has embedded it.

It starts as root, and becomes the job's user before it reads a task's environment or the job's ledger.
It imports each part late, since an embedded interpreter pays for every module.
"""

from __future__ import annotations

import posix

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
    as_user()  # it hides this process's memory


def rehearse(library: str, has_slurm: bool) -> None:
    """The agent's children are to find every module loaded."""
    from . import ending, growth, measuring, server  # noqa: F401

    server.rehearse(library, has_slurm)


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
        from . import ending

        ending.end(facts, channels, lambda: _become_user(facts, channels, as_user))
        return
    from . import beginning, query

    query.set_alarm(facts.timeout)
    prepared = beginning.Prepared("", "", lambda: (None, ""))
    if facts.has_shards:
        prepared = beginning.prepare(facts, channels, reserve)
    _become_user(facts, channels, as_user)
    from . import server

    server.answer_tasks(facts, channels, server.Server(library, facts, prepared).answer)
