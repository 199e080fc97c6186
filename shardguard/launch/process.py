"""The course of a policy process, whether the agent had it waiting or slurmstepd has embedded it.

It starts as root, and becomes the job's user before it reads a task's environment or the job's ledger.
It imports each part late, since an embedded interpreter pays for every module.
"""

from __future__ import annotations

import posix

from .facts import Facts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def rehearse(library: str, has_slurm: bool) -> None:
    """The agent's children are to find every module loaded."""
    from . import ending, growth, measuring, server  # noqa: F401

    server.rehearse(library, has_slurm)


def serve(
    library: str,
    data: bytes,
    fds: tuple[int, ...],
    hide: Callable[[], None],
    reserve: Callable[[int, int], int],
) -> None:
    """The last two are functions of spank/embed.c."""

    def become_user() -> None:
        for fd in {facts.mailbox_fd, facts.node_fd} - {-1}:
            posix.close(fd)
        if posix.geteuid() == 0:
            posix.setgroups(facts.groups)
            posix.setresgid(facts.gid, facts.gid, facts.gid)
        posix.setresuid(facts.uid, facts.uid, facts.uid)
        hide()

    facts = Facts(data, *fds)
    posix.umask(0o022)
    if facts.has_ended:
        from . import ending

        return ending.end(facts, become_user)
    from . import beginning, query

    query.set_alarm(facts.timeout)
    prepared = beginning.prepare(facts, reserve)
    become_user()
    from . import server

    server.answer_tasks(facts, server.Server(library, facts, prepared).answer)
