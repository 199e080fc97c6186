"""One step on one node, as the job's user: gather the facts once, then run the policy for each task."""

from __future__ import annotations

import posix
import sys
import time

from .. import messages, policy
from ..errors import SetupError, ShardguardError, ShareError
from ..inventory import devices, inventory
from ..layers.files import Files
from ..settings import Settings
from ..slurm import allocation, dmem, gres
from ..state import launches, ledger, records
from ..state.job_state import attempt
from . import descriptors, neighbours, query
from .beginning import Prepared
from .facts import Facts
from .wire import Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..budget import Decision

USUAL_VARIABLES = 120  # in a task's environment
INVENTED_FACTS = (
    b"node_dir_errno=0 state_dir=/dev/null node=n job=7 step=0 tasks=1 shards=1 flag= uid=1000 gid=1000 "
    b"daemon_uid=0 stepd= started_ms=0 timeout_ms=5000 word=gpu_memory=16G word=state_dir=/dev/null "
).replace(b" ", b"\0")


def _is_counted(held: allocation.Allocation, decision: Decision) -> bool:
    return "driver" in decision.layers and any(gpu.device.is_countable for gpu in held.gpus)


class Server:
    def __init__(self, library: str, facts: Facts, prepared: Prepared) -> None:
        self._facts, self._step, self._prepared = facts, facts.step, prepared
        self._files = Files(f"{library}/python/shardguard", f"{library}/libshardguard.so", prepared.ledger)
        self._fault = ""
        try:
            if facts.has_shards:
                self._gather(facts)
        except ShardguardError as error:
            self._fault = str(error)

    def _gather(self, facts: Facts) -> None:
        if not posix.access(self._files.library, posix.X_OK):  # root has loaded the policy from there
            raise SetupError(f"the job's user cannot read {self._files.library}; run `shardguard check`")
        self._settings = settings = Settings(facts.words)
        self._job, self._silence = self._prepared.record()
        place = settings.state_dir, facts.node, facts.daemon_uid
        if self._needs_inventory():
            self._inventory = devices.for_launch(*place, facts.stepd, facts.deadline(0.9))
        else:
            self._inventory = inventory.load(*place) or inventory.Inventory([], {})

    def _needs_inventory(self) -> bool:
        given = self._settings.shards_per_gpu
        if not self._job or self._job.resized:
            return not given.every
        held = gres.job_shards(self._job.detail).values()
        return not all(shards.total or given.get(shards.type) for shards in held)

    def answer(self, fd: int, kind: type[Task] = Task) -> None:
        try:
            task = kind(fd)
            try:
                self._decide(task)
            except ShardguardError as error:
                task.fail(str(error))
        except ConnectionError:
            pass  # the task was cancelled; the others still get their answers

    def _decide(self, task: Task) -> None:
        if not self._facts.has_shards:
            return task.reply(policy.without_cap(task.env), [], [])
        if self._fault:
            return task.fail(self._fault)
        settings, job = self._settings, self._job
        if job and job.lacks_user_name:  # Slurm sets this for each task, from the job's credential
            job.user = task.env.get("SLURM_JOB_USER", job.user)
        gpus, kernel = self._inventory.devices, (devices.likely_vendor(), dmem.limited_regions(task.cgroups))
        held = allocation.resolve(self._step, task.env, job, gpus, settings, task.can_open, *kernel)
        is_told = task.local_id == 0 and neighbours.previous_has_same_cap(
            self._facts.node, task.env, held, self._inventory
        )
        outcome = policy.run(task.env, held, settings, self._facts.flag, self._files, told_elsewhere=is_told)
        fault = self._ledger_fault(held, outcome.decision)
        if fault and settings.on_error == "fail":
            return task.fail(fault)
        if outcome.decision.reason or not _is_counted(held, outcome.decision):
            attempt(posix.chmod, self._prepared.ledger, 0o600 | ledger.UNGUARDED)
        if task.local_id != 0:  # the first task speaks for the step
            return task.reply(outcome.env, [], [])
        user = job.user if job else task.env.get("SLURM_JOB_USER", "")
        logged = messages.log_line(held, outcome.decision, user)
        slots = launches.slots(launches.RAN_AFTER_FAULT if fault else outcome.decision.reason, bool(job))
        told = [messages.without_ledger(self._step, fault)] if fault else []
        logged += " ledger=none" if fault else ""
        task.reply(outcome.env, [*outcome.lines, *told], [*self._troubles(), logged, *told], slots)

    def _troubles(self) -> list[str]:
        """Those of root's work, for slurmd's log."""
        job, prepared, lines = self._step.job_id, self._prepared, []
        if not prepared.ledger:
            lines.append(
                f"cannot keep the state of job {job} in {self._settings.state_dir}: {prepared.ledger_error}"
            )
        if self._silence:
            lines.append(f"job={job} has no record: {self._silence}")
        return lines

    def _ledger_fault(self, held: allocation.Allocation, decision: Decision) -> str:
        """Why the driver layer cannot count this task together with the job's others, or ""."""
        error = self._prepared.ledger_error
        if not error or decision.reason or not _is_counted(held, decision):
            return ""
        return f"cannot make the job's ledger in {self._settings.state_dir}: {error}"


def _outlast(task: int) -> None:
    """Keeps the task's terminal open for the receipt. slurmstepd then ends this process.

    Slurm waits a minute for a terminal that stays open, and may skip the hook that would end this process.
    """
    while attempt(posix.kill, task, 0):
        time.sleep(1)
    time.sleep(1)


def answer_tasks(facts: Facts, answer: Callable[[int], None]) -> None:
    task_with_terminal = 0
    for _ in range(facts.step.tasks):
        query.set_alarm(0)  # a task may be long in coming: another plugin may be fetching its container
        pid, fds = descriptors.receive(facts.tasks_fd)
        if not fds:  # slurmstepd and its tasks have gone, or TASK_PATIENCE of spank/handoff.c has passed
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


class InventedTask(Task):
    """One with no process behind it, which could answer questions."""

    def can_open(self, path: str) -> bool:
        return True

    def cgroups(self) -> str:
        return ""


def rehearse(library: str, has_slurm: bool) -> None:
    """Takes an invented step the whole way that a real one goes. The agent does so, as root, beforehand."""
    if has_slurm:
        query.load_bindings().lib.load_plugins()
    job = records.decode(records.EXAMPLE)
    server = Server(library, Facts(INVENTED_FACTS), Prepared("/ledger", "", lambda: (job, "")))
    env = ["SLURM_JOB_ID=7", "SLURM_SHARDS_ON_NODE=1", "SLURM_STEP_GPUS=0"]
    env += [f"VARIABLE_{number}={'x' * number}" for number in range(USUAL_VARIABLES)]
    request = "\0".join(["0", *env, "\0"]).encode()
    fd = posix.memfd_create("rehearsal")  # in place of the task's socket: the reply follows the request
    try:
        posix.pwrite(fd, request, 0)
        server.answer(fd, InventedTask)
        reply = posix.pread(fd, 1 << 16, len(request))
    finally:
        posix.close(fd)
    if b"+SHARDGUARD_PLAN=" not in reply:
        raise ShareError("it gives no cap: " + reply.decode("utf-8", "replace").replace("\0", " ").strip())
