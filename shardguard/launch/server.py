"""One step on one node: gather the facts once, then run the policy for each task."""

from __future__ import annotations

import posix

from .. import allocation, messages, policy
from ..errors import ShardguardError, ShareError
from ..layers.apply import Files
from ..node import launches, records, surroundings
from ..node.devices import DeviceFinder
from ..settings import Settings
from ..slurm import gres
from ..slurm.job import Step
from . import ending, neighbours
from .wire import Task

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..budget import Decision

USUAL_VARIABLES = 120  # in a task's environment


class Server:
    def __init__(self, library: str, facts: list[str], words: list[str]) -> None:
        """`facts` come from spank/step.c, and `words` from the plugstack line."""
        self._facts = dict(fact.split("=", 1) for fact in facts)
        self._has_shards = self._facts["shards"] == "1"
        self._step = Step(int(self._facts["job"]), self._facts["step"], int(self._facts["tasks"]))
        ledger = self._facts["ledger"]
        self._files = Files(f"{library}/python/shardguard", f"{library}/libshardguard.so", ledger)
        self._words, self._fault = words, ""
        try:
            if self._has_shards and "receipt" not in self._facts:
                self._gather(words)
        except ShardguardError as error:
            self._fault = str(error)

    def _gather(self, words: list[str]) -> None:
        start, node = int(self._facts["started_ms"]) / 1000, self._facts["node"]
        self._settings = settings = Settings(words)
        self._job = records.decode(self._facts.get("record", ""))

        self._finder = finder = DeviceFinder(node, settings.state_dir, int(self._facts["daemon_uid"]))
        if self._needs_inventory():
            self._devices = finder.find_for_launch(self._facts["stepd"], start + settings.timeout * 0.9)
        else:
            self._devices = finder.find()

    def _needs_inventory(self) -> bool:
        given = self._settings.shards_per_gpu
        if not self._job or self._job.resized:
            return not given.every
        held = gres.job_shards(self._job.detail).values()
        return not all(shards.total or given.get(shards.type) for shards in held)

    def answer(self, fd: int, kind: type[Task] = Task) -> None:
        if "receipt" in self._facts:
            return ending.write_receipt(fd, self._step, self._facts, self._words)
        try:
            task = kind(fd)
            try:
                self._decide(task)
            except ShardguardError as error:
                task.fail(str(error))
        except ConnectionError:
            pass  # the task was cancelled; the others still get their answers

    def _decide(self, task: Task) -> None:
        if not self._has_shards:
            return task.reply(policy.without_cap(task.env), [], [])
        if self._fault:
            return task.fail(self._fault)
        settings, job = self._settings, self._job
        kernel = surroundings.find(task.cgroups)
        held = allocation.resolve(self._step, task.env, job, self._devices, settings, task.can_open, kernel)
        is_told = task.local_id == 0 and neighbours.previous_has_same_cap(
            self._facts["node"], task.env, held, self._finder
        )
        outcome = policy.run(
            task.env, held, settings, self._facts["option"], self._files, told_elsewhere=is_told
        )
        fault = self._ledger_fault(held, outcome.decision)
        if fault and settings.on_error == "fail":
            return task.fail(fault)
        if task.local_id != 0:  # the first task speaks for the step
            return task.reply(outcome.env, [], [])
        user = job.user if job else task.env.get("SLURM_JOB_USER", "")
        logged = messages.log_line(held, outcome.decision, settings, user)
        if not fault:
            slots = launches.slots(outcome.decision.reason, bool(job))
            return task.reply(outcome.env, outcome.lines, [logged], slots)
        told = messages.without_ledger(self._step, fault)
        slots = launches.slots(launches.RAN_AFTER_FAULT, bool(job))
        task.reply(outcome.env, [*outcome.lines, told], [f"{logged} ledger=none", told], slots)

    def _ledger_fault(self, held: allocation.Allocation, decision: Decision) -> str:
        """Why the driver layer cannot count this task together with the job's others, or ""."""
        error = self._facts.get("state_error")
        is_counted = "driver" in decision.layers and any(gpu.device.is_countable for gpu in held.gpus)
        if not error or decision.reason or not is_counted:
            return ""
        return f"cannot make the job's ledger in {self._settings.state_dir}: {error}"


class InventedTask(Task):
    """One with no process behind it, which could answer questions."""

    def can_open(self, path: str) -> bool:
        return True

    def cgroups(self) -> str:
        return ""


def rehearse(library: str) -> None:
    """Takes an invented step the whole way that a real one goes. The agent does so, as root, beforehand."""
    facts = "job=7 step=0 tasks=1 shards=1 node=n option= ledger=/ledger daemon_uid=0 stepd= started_ms=0"
    words = ["gpu_memory=16G", "state_dir=/dev/null"]
    server = Server(library, [*facts.split(), "record=" + records.EXAMPLE], words)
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
