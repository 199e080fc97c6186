"""The job that the probe runs in: its share, its ledger, and the workers that use its GPU."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from subprocess import PIPE
from typing import Any

from ..errors import ShardguardError
from ..gpus.helper import NoAnswer
from ..plan import LEDGER, MIB, VARIABLE, Gpu, Plan
from ..sizes import describe
from ..state import ledger
from ..text import quote

LONGEST_PROBE = 50  # seconds
LARGEST_CONTEXT = 768 * MIB  # assumed until NVML has measured one; an H200's takes 518 MiB
# Under the command's name, `import shardguard` leaves the process's cap alone.
START = (
    "import sys; sys.argv[0] = 'shardguard'; sys.path.insert(0, sys.argv.pop(1)); "
    "from shardguard.check.{} import main; main()"
)


class Failed(ShardguardError):
    """The layer under test does not do what it should."""


class NotChecked(ShardguardError):
    """The check cannot be made here, which says nothing about its layer."""


def command(python: str, packages: Path, module: str) -> list[str]:
    return [python, "-I", "-c", START.format(module), str(packages)]


def counted() -> int:
    """The bytes that the job's processes hold, by its ledger. A worker's start clears the ended ones."""
    path = os.environ.get(LEDGER, "")
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise Failed(f"the job cannot read its ledger {quote(path)}: {error.strerror}") from None
    words = memoryview(data[: ledger.SIZE].ljust(ledger.SIZE, b"\0")).cast("Q")
    slots = range(ledger.FIRST_SLOT, ledger.FIRST_NOTE, 4)  # each has a turn, a GPU, a step and its bytes
    return sum(words[slot + 3] for slot in slots if words[slot] % 2)


class Worker(subprocess.Popen[str]):
    """A process of worker.py. After NoAnswer it may still hold memory, so no other check is safe."""

    def __init__(self, env: Mapping[str, str], patience: Callable[[], float]) -> None:
        program = command(sys.executable, Path(__file__).parents[2], "worker")
        super().__init__(program, stdin=PIPE, stdout=PIPE, stderr=PIPE, errors="replace", env=env)
        self._patience = patience

    def ask(self, *question: object) -> Any:
        """Calls a method of `worker.Cuda`."""
        assert self.stdin and self.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self.stdin.fileno(), json.dumps(question).encode() + b"\n")
        if not select.select([self.stdout], [], [], seconds := self._patience())[0]:
            self.kill()
            raise NoAnswer(f"the GPU's driver did not answer within {seconds:.0f} s; try `nvidia-smi` there")
        if answer := self.stdout.readline():
            return json.loads(answer)
        last = self.close().strip().rpartition("\n")[2]
        raise Failed(f"a CUDA program ended with status {self.returncode}: {quote(last)}")

    def close(self) -> str:
        """Waits until the process, and so its memory, is gone. Gives its standard error, each time."""
        try:
            return self.communicate(timeout=self._patience())[1]
        except subprocess.TimeoutExpired:
            self.kill()
            raise NoAnswer("the GPU's driver does not let a process end; try `nvidia-smi` there") from None

    def was_refused(self) -> bool:
        """Ends the process, and tells the library's refusal from a full card: CUDA's error is the same."""
        return "shardguard: refused" in self.close()


class ProbeJob:
    def __init__(self, plan: Plan, timeout: float) -> None:
        self._timeout, self._deadline = timeout, time.monotonic() + LONGEST_PROBE
        self._gres = plan.gres or "shard"
        # This worker sees the true card. It makes no context, and stays out of the ledger.
        whole = {VARIABLE: Plan.of_shards(0, 1, 1, 0).encode(), LEDGER: os.devnull}
        self.witness = Worker({**os.environ, **whole}, self.patience)
        self.card, self.uuid = self.witness.ask("card")
        memory = self.witness.ask("total")
        gpu = plan.match(self.uuid, "")
        self.gpu = gpu.changed(memory=gpu.memory or memory)
        self.budget, self.cuda_total = self.gpu.step_budget, plan.visible_total(self.gpu)
        if self.budget >= memory:
            raise NotChecked(f"the budget is no less than the card's {describe(memory)}; correct gpu_memory=")
        self._shard: int = min(self.gpu.memory, memory) // gpu.total  # gpu_memory= may overstate the card
        self.context = LARGEST_CONTEXT  # the most that a worker's context takes of the card
        self.context_charge = 0  # what the library charges for one; 0 where unknown

    def patience(self) -> float:
        return max(min(self._timeout, self._deadline - time.monotonic()), 1)

    def require(self, contexts: int, more: int = 0) -> None:
        """Every check calls this before it takes memory, with all that it would get if no layer held."""
        need, share = contexts * self.context + more, self.gpu.step * self._shard
        if need > share:
            shards = -(-need // self._shard)
            remedy = f"add --gres={self._gres}:{shards}" if shards < self.gpu.total else "use a larger GPU"
            raise NotChecked(f"it may take {describe(need)}, and the share is {describe(share)}; {remedy}")

    def _make_context(self, worker: Worker) -> bool:
        """An error is the library's only if a process in which it is idle has none."""
        try:
            return bool(worker.ask("make_context"))
        except Failed:
            with contextlib.closing(Worker({**os.environ, VARIABLE: ""}, self.patience)) as control:
                try:
                    control.ask("make_context")
                except Failed as error:
                    raise NotChecked(f"CUDA fails without the driver layer too: {error}") from None
            raise

    @contextlib.contextmanager
    def worker(self, limit: int = 0, is_cleared: bool = False, time_slice: int = 0) -> Iterator[Worker]:
        """One with a context. With a `limit`, that is its budget. Without one it has the job's environment.

        A cleared one has only what finds the driver and the GPU.
        """
        kept = ("CUDA_", "LD_LIBRARY_PATH") if is_cleared else ""
        env = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        if limit:
            gpu = Gpu(self.gpu.id, self.gpu.uuid, limit, 1, 1, 1, 1)
            env[VARIABLE] = Plan("check", 0, False, [gpu], slices=[time_slice]).encode()
        with contextlib.closing(Worker(env, self.patience)) as worker:
            if not self._make_context(worker):
                place = "budget" if worker.was_refused() else "card"
                raise NotChecked(f"the {place} has no room for a CUDA context")
            yield worker
