"""A call in a process of its own, for libraries that can hang, crash or exit: NVML and libslurm."""

from __future__ import annotations

import gc
import os
import pickle
import select
import signal
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

from ..errors import ShardguardError

T = TypeVar("T")


class NoAnswer(ShardguardError):
    """The helper hung or died."""


class Helper:
    """Forks for each call. While one hangs where not even SIGKILL ends it, no other is started."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name = name
        self._timeout = timeout
        self._stuck = 0

    def call(self, function: Callable[[], T]) -> T:
        """Passes on the function's ShardguardError, and makes one of any other way that it fails."""
        if self._stuck and not os.waitpid(self._stuck, os.WNOHANG)[0]:
            raise NoAnswer(f"{self._name} still hangs, in process {self._stuck}")
        self._stuck = 0
        reading, writing = os.pipe()
        with open(reading, "rb", 0), open(os.memfd_create("output"), "rb") as output:
            try:
                pid = os.fork()
                if pid == 0:
                    self._child(function, writing, output.fileno())
            finally:
                os.close(writing)
            try:
                data = self._receive(reading)
            finally:
                self._end(pid)
            try:
                answer: T | ShardguardError = pickle.loads(data)
            except (pickle.UnpicklingError, EOFError):
                output.seek(0)
                last = os.fsdecode(output.read()).strip().rpartition("\n")[2]
                raise NoAnswer(f"{self._name} gave no answer: {last or 'its process died'}") from None
        if isinstance(answer, ShardguardError):
            raise answer
        return answer

    def _child(self, function: Callable[[], object], answers: int, output: int) -> NoReturn:
        try:
            gc.disable()  # a collection would copy every page that it shares with its caller
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # One that hangs must keep neither the metrics' port nor its caller's pipes open.
            os.dup2(output, 1)
            os.dup2(output, 2)
            for fd in map(int, os.listdir("/proc/self/fd")):
                if fd > 2 and fd != answers:
                    os.closerange(fd, fd + 1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(self._timeout) + 2)  # in case its caller is killed first
            try:
                answer = function()
            except ShardguardError as error:
                answer = error
            except Exception as error:
                answer = NoAnswer(f"{self._name} gave no answer: {type(error).__name__}: {error}")
            with open(answers, "wb") as pipe:
                pickle.dump(answer, pipe)
        finally:
            os._exit(0)

    def _receive(self, fd: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        chunks = []
        while select.select([fd], [], [], max(deadline - time.monotonic(), 0))[0]:
            chunks.append(os.read(fd, 1 << 20))
            if not chunks[-1]:
                return b"".join(chunks)
        raise NoAnswer(f"{self._name} did not answer within {self._timeout:g} s")

    def _end(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        for pause in (0.001, 0.002, 0.005, 0.02, 0.1, 0.5):
            time.sleep(pause)
            if os.waitpid(pid, os.WNOHANG)[0]:
                return
        self._stuck = pid
