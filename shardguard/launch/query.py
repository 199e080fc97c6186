"""Root's requests to the controller, at a job's start and at its end. The job's user would be rate limited.

A request can block for 20 seconds, so a child makes it, which stays root when the policy process does not.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import fcntl
import posix
import select
import sys
import time

from ..slurm import api
from ..state import records
from ..state.job_state import attempt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..slurm.job import Job
    from ..state.job_state import JobState
    from .facts import Facts

# The parts of `timeout` after which a launch goes on without the user's name, and without the record.
NAME_DEADLINE, RECORD_DEADLINE = 0.25, 0.5
LAST_DEADLINE = 0.75  # for the record, where the interpreter was slow to start


def set_alarm(seconds: float) -> None:
    """spank/policy.c ends the process at the signal, wherever it is stuck. 0 takes the alarm back."""
    _signal.setitimer(_signal.ITIMER_REAL, seconds)


def load_bindings() -> Any:
    """Slurm's symbols must be there already: slurmstepd has them, and the agent's warm policy loads them."""
    try:
        __import__("_cffi_backend")
    except ModuleNotFoundError:  # the installation uses the system's packages
        import site

        sys.path += site.getsitepackages()
    return __import__("_shardguard_slurm")


def _look_up_user(uid: int, deadline: float) -> Callable[[int], str]:
    """Starts at once, so that a slow directory service does not pass for a silent controller."""
    names: dict[int, str] = {}
    done = _thread.allocate_lock()

    def look_up() -> None:
        names[uid] = api.user_name(uid)
        done.release()

    def name_of(wanted: int) -> str:
        done.acquire(timeout=max(deadline - time.monotonic(), 0))
        return names.get(wanted, str(wanted))

    done.acquire()
    _thread.start_new_thread(look_up, ())
    return name_of


def _ask(facts: Facts, state: JobState) -> Job:
    """Of the steps that start together, the first asks and the others find its answer."""
    attempt(lambda: fcntl.flock(state.open("query", posix.O_RDWR | posix.O_CREAT), fcntl.LOCK_EX))
    job = state.record(facts.uid)
    if not job:
        bindings = load_bindings()  # first, or the two threads would take turns for the interpreter
        name_of = _look_up_user(facts.uid, facts.deadline(NAME_DEADLINE))
        job = api.Api(bindings, facts.node, name_of).job(facts.step.job_id)
        attempt(state.store_record, job)
    return job


def _await_answer(answer: int, deadline: float) -> str:
    data, waiting = b"", select.poll()
    waiting.register(answer, select.POLLIN)
    while waiting.poll(1000 * max(deadline - time.monotonic(), 0)) and (more := posix.read(answer, 1 << 16)):
        data += more
    return data.decode("utf-8", "surrogateescape")


def in_child(facts: Facts, work: Callable[[], str], deadline: float) -> Callable[[], str]:
    """Gives the function that waits for the work's result, or for why it failed. That is "" if it is late."""
    reading, writing = posix.pipe()
    try:
        child = posix.fork()
    except OSError as error:
        child = -1
        posix.write(writing, f"cannot fork: {error.strerror}".encode())
    if child == 0:
        try:
            posix.close(facts.tasks_fd)
            try:
                text = work()
            except Exception as error:  # the launch goes on, and logs it
                text = str(error)
            posix.write(writing, text.encode("utf-8", "surrogateescape")[: records.LONGEST])
            posix.close(writing)  # exiting would tell the parent too, but later
        finally:
            posix._exit(0)
    posix.close(writing)
    return lambda: _await_answer(reading, deadline)


def start(facts: Facts, state: JobState) -> Callable[[], tuple[Job | None, str]]:
    """Gives the function that waits for the record. Without one it gives the cause, where that is known."""

    def ask() -> str:
        """A record that comes late still serves the job's later steps."""
        set_alarm(facts.timeout)
        attempt(lambda: posix.write(posix.open("/proc/self/comm", posix.O_WRONLY), b"shardguard-ask"))
        return records.encode(_ask(facts, state)).decode("utf-8", "surrogateescape")

    def result() -> tuple[Job | None, str]:
        text = answer()
        return records.decode(text), "" if text.startswith(records.HEADER) else " ".join(text.split())

    deadline = min(time.monotonic() + RECORD_DEADLINE * facts.timeout, facts.deadline(LAST_DEADLINE))
    answer = in_child(facts, ask, deadline)
    return result


def is_running(facts: Facts) -> str:
    """For a child. The controller ends a job before it has the job's tasks signalled."""
    return "yes" if api.Api(load_bindings(), facts.node, str).find(facts.step.job_id) else "no"
