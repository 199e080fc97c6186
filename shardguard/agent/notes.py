"""Copies each account into Slurm's accounting, as the job's SystemComment, once its run has ended there.

That field reaches sacct by default, and only an operator can set it, through slurmdbd. Slurm itself puts
only the errors of burst buffers there. slurmdbd lets one write only to a job's latest run, so the note
also has the lines of earlier runs.

A round is one sacct, and one sacctmgr for each note. slurmdbd has no conditional write, so a round writes
only while its rows are fresh, and a job's nodes check in a later round that their lines have stayed.
"""

from __future__ import annotations

import contextlib
import os
import random
import re
import time
from collections.abc import Callable

from ..errors import ShardguardError
from ..gpus.helper import Helper
from ..slurm import command, sacct
from ..slurm.sacct import JobRow
from ..state import job_state, records, writes
from ..state.account import NOTE, PLAIN, Account, in_note

TIMEOUT = 20.0  # seconds for one command, as are the others
FRESH = 2.0  # for so long after sacct has answered, a round starts writes
SHORTEST_WAIT, LONGEST_WAIT = 3.0, 300.0  # between rounds
RESTRAINT = 20  # a node waits so many times as long as sacct took, so that all yield to a busy slurmdbd
MOST_JOBS = 200  # at a time
SETTLED = 30  # seconds after a start, by which the controller has sent slurmdbd all of the row
MOST_LINES = 16  # of a run, beyond which only its first refusal and its first use are added
LONGEST_NOTE = 60000  # slurmdbd's column holds 65,535 bytes
ACCOUNT_FILE = re.compile(r"(\d+)\.(\d+)")  # in `STATE_DIR/NODE/recent`: the job, and its run's start
KILLED = ("CANCELLED", "TIMEOUT", "PREEMPTED", "REQUEUED", "NODE_FAIL", "DEADLINE")


def _rows(jobs: set[int]) -> list[JobRow]:
    """Each run of these jobs, oldest first."""
    return list(sacct.jobs(TIMEOUT, "--allocations", f"--jobs={','.join(map(str, jobs))}"))


def _ended_run(account: Account, runs: list[JobRow]) -> JobRow | None:
    """A job that was resized has a row for each size."""
    # Slurm 22.05 can lose the start of a run that is requeued at once.
    if not any(run.start <= account.start if run.start else run.state == "REQUEUED" for run in runs):
        return None
    ended = (run for run in runs if run.end and run.end >= account.start)
    return next((run for run in ended if run.state != "RESIZING"), None)


def _is_news(account: Account, known: list[Account]) -> bool:
    others = [other for other in known if (other.job, other.start) == (account.job, account.start)]
    if any(other.node == account.node.lower() for other in others):
        return False
    is_first_refusal = account.refused and not any(other.refused for other in others)
    is_first_use = account.used == "yes" and not any(other.used == "yes" for other in others)
    return len(others) < MOST_LINES or is_first_refusal or is_first_use


def _note(account: Account, rows: list[JobRow]) -> bool:
    """Gives whether the account needs nothing more. It adds its line to `rows` too."""
    runs = [row for row in rows if row.number == account.job]
    run = _ended_run(account, runs)
    # A short array task can end under the pending array's name, "5_[0-1]". sacctmgr takes that for all tasks.
    if not run or "[" in run.id:
        return False
    reached = [runs[-1], *(row for row in runs if row.state == "RESIZING")]  # by a write to the job
    is_taken = any(row.note and not row.note.startswith(NOTE) for row in reached)
    if is_taken or not _is_news(account, [known for row in runs for known in row.accounts]):
        return True
    if run.state in KILLED and account.end != "failed":
        account = account.changed(end="killed")
    note = (runs[-1].note + "; " if runs[-1].note else NOTE) + account.encode().lower()
    if len(note) > LONGEST_NOTE or not PLAIN.union(" =:;").issuperset(note):
        return True
    # sacctmgr takes a bare id for every task or part under it. Those are of an older job that had the id,
    # unless the row is new: Slurm 22.05 can list a task under its array's bare id at first.
    is_unsettled = run.id == str(run.number) and time.time() < account.start + SETTLED
    is_shared = any(row.id.startswith((run.id + "_", run.id + "+")) for row in rows)
    if is_shared or (is_unsettled and any(row.number != run.number for row in _rows({account.job}))):
        return not is_unsettled
    where = ["modify", "job", "where", f"JobID={run.id}"]
    command.run(TIMEOUT, "sacctmgr", "--immediate", *where, "set", f"SystemComment={note}")
    rows[rows.index(runs[-1])] = runs[-1]._replace(note=note, accounts=in_note(note))
    # Another node may have read the note before this write, and write after it, also for another task of an
    # array. The next round looks.
    return run.node_count == 1 and len(runs) == 1 and "_" not in run.id


def _has_step(node_dir: str, job: int, start: int) -> bool:
    """Whether that run has a step on the node. The job's next run may have one instead."""
    with contextlib.suppress(OSError):
        record = records.read(f"{node_dir}/jobs/{job}/record")
        return not record or record.start == start
    return os.path.exists(f"{node_dir}/jobs/{job}")


def _round(node_dir: str, runs: list[tuple[int, int]]) -> float:
    """For these jobs and starts. Gives the seconds that sacct took."""
    started = time.monotonic()
    rows = _rows({job for job, _ in runs})
    answered, failure = time.monotonic(), None
    with writes.own_folder(node_dir) as node:
        job_state.prune(node)
        for job, start in runs:
            # Only now is the account final, since a step may have come while sacct ran.
            if time.monotonic() < answered + FRESH and not _has_step(node_dir, job, start):
                account = job_state.JobState(node, job).account(start)
                try:
                    if account and _note(account, rows):
                        os.unlink(f"recent/{job}.{start}", dir_fd=node)
                except ShardguardError as error:
                    failure = error  # the other jobs still get theirs
    if failure:
        raise failure
    return answered - started


class Notes:
    def __init__(self, say: Callable[[str, object], None]) -> None:
        self._say = say
        self._helper = Helper("slurmdbd", 3 * TIMEOUT)
        self._runs: set[tuple[int, int]] = set()
        self._pause = SHORTEST_WAIT  # that slurmdbd gets after each round. It doubles with each failure
        self._wait = SHORTEST_WAIT  # it doubles until an account comes or goes, as under an idle salloc
        self._since = time.monotonic()

    def _collect(self) -> None:
        self._since = time.monotonic()
        self._pause, self._wait = (min(2 * last, LONGEST_WAIT) for last in (self._pause, self._wait))
        self._pause = min(max(RESTRAINT * self._helper.result(), SHORTEST_WAIT), LONGEST_WAIT)
        self._say("cannot write a job's note", "")

    def _start_round(self, node_dir: str) -> None:
        files = filter(None, map(ACCOUNT_FILE.fullmatch, os.listdir(f"{node_dir}/recent")))
        known, self._runs = self._runs, {(int(name[1]), int(name[2])) for name in files}
        if self._runs != known:
            self._wait = SHORTEST_WAIT / 2
        if time.monotonic() < self._since + max(self._pause, self._wait):
            return
        if runs := [run for run in self._runs if not _has_step(node_dir, *run)]:
            runs = random.sample(runs, min(len(runs), MOST_JOBS))  # so that none is always last
            self._helper.start(lambda: _round(node_dir, runs))

    def tend(self, node_dir: str) -> None:
        """Never waits for slurmdbd."""
        try:
            if self._helper.answers and self._helper.has_ended():
                self._collect()
            if not self._helper.answers and os.path.isdir(f"{node_dir}/recent"):
                self._start_round(node_dir)
        except (ShardguardError, OSError) as error:
            self._say("cannot write a job's note", str(error).removesuffix("; raise --timeout"))

    def stop(self) -> None:
        self._helper.cancel()
