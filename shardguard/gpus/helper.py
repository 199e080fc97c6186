"""A call in a process of its own, for libraries that can hang, crash or exit: NVML and libslurm."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from ..errors import ShardguardError

T = TypeVar("T")


class NoAnswer(ShardguardError):
    """The helper hung or died."""


class Helper:
    """Runs one function at a time in a forked child. While the last cannot be killed, no other is started."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name, self._timeout = name, timeout
        self.answers: socket.socket | None = None  # during a call; readable once the function has returned
        self._pid = 0

    def call(self, function: Callable[[], T]) -> T:
        self.start(function)
        return cast(T, self.result())

    def start(self, function: Callable[[], object]) -> None:
        """End the call with `result` or `cancel`."""
        if not self.has_ended():
            raise NoAnswer(f"{self.name} still hangs, in process {self._pid}")
        self.deadline = time.monotonic() + self._timeout
        self._output = open(os.memfd_create("output"), errors="surrogateescape")
        ours, theirs = socket.socketpair()
        with theirs:
            # Python drops what a signal's handler raises inside a fork hook, such as that of `logging`.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
            try:
                self._pid = os.fork()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if self._pid == 0:
                self._child(function, theirs)
        self.answers = ours

    def _child(self, function: Callable[[], object], answers: socket.socket) -> NoReturn:
        try:
            gc.disable()  # a collection would copy every page that it shares with its caller
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            # A child that hangs must keep neither the metrics' port nor its caller's pipes open.
            os.dup2(self._output.fileno(), 1)
            os.dup2(self._output.fileno(), 2)
            for fd in map(int, os.listdir("/proc/self/fd")):
                if fd > 2 and fd != answers.fileno():
                    os.closerange(fd, fd + 1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(int(self._timeout) + 2)  # in case its caller is killed first
            try:
                answer = function()
            except ShardguardError as error:
                answer = error
            except Exception as error:
                answer = NoAnswer(f"{self.name} gave no answer: {type(error).__name__}: {error}")
            answers.sendall(pickle.dumps(answer))
        finally:
            os._exit(0)

    def result(self) -> Any:
        """Waits until the deadline at most. Raises the function's ShardguardError, or NoAnswer."""
        assert self.answers
        self.answers.settimeout(max(self.deadline - time.monotonic(), 0.01))
        try:
            with self.answers.makefile("rb") as file:
                answer = pickle.load(file)
        except socket.timeout:
            raise NoAnswer(f"{self.name} did not answer within {self._timeout:g} s") from None
        except (pickle.UnpicklingError, EOFError):
            self._output.seek(0)
            last = self._output.read().strip().rpartition("\n")[2]
            raise NoAnswer(f"{self.name} gave no answer: {last or 'its process died'}") from None
        finally:
            self.cancel()
        if isinstance(answer, ShardguardError):
            raise answer
        return answer

    def cancel(self) -> None:
        if self.answers:
            self._output.close()
            self.answers.close()
            self.answers = None
        for pause in (0.001, 0.002, 0.005, 0.02, 0.1, 0.5):
            if not self.has_ended():  # or its id is now 0, which would mean the caller's whole process group
                os.kill(self._pid, signal.SIGKILL)
                time.sleep(pause)

    def has_ended(self) -> bool:
        """Reaps the child. One that is stuck inside a driver outlives even SIGKILL."""
        if self._pid and os.waitpid(self._pid, os.WNOHANG)[0]:
            self._pid = 0
        return not self._pid
