"""A call in a process of its own, for libraries that can hang, crash or exit: NVML and libslurm."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

from ..errors import ShardguardError

T = TypeVar("T")


class NoAnswer(ShardguardError):
    """The helper hung or died."""


class Call(Generic[T]):
    """A function that is running in a forked child. End it with `result` or `cancel`."""

    def __init__(self, name: str, timeout: float, function: Callable[[], T]) -> None:
        self._name = name
        self._timeout = timeout
        self.deadline = time.monotonic() + timeout
        self._output = open(os.memfd_create("output"), errors="surrogateescape")
        self.answers, theirs = socket.socketpair()  # readable once the function has returned
        with theirs:
            self.pid = os.fork()
            if self.pid == 0:
                self._child(function, theirs)

    def _child(self, function: Callable[[], T], answers: socket.socket) -> NoReturn:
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
            answer: T | ShardguardError
            try:
                answer = function()
            except ShardguardError as error:
                answer = error
            except Exception as error:
                answer = NoAnswer(f"{self._name} gave no answer: {type(error).__name__}: {error}")
            answers.sendall(pickle.dumps(answer))
        finally:
            os._exit(0)

    def result(self) -> T:
        """Waits until the deadline at most. Raises the function's ShardguardError, or NoAnswer."""
        self.answers.settimeout(max(self.deadline - time.monotonic(), 0.01))
        try:
            with self.answers.makefile("rb") as file:
                answer: T | ShardguardError = pickle.load(file)
        except socket.timeout:
            raise NoAnswer(f"{self._name} did not answer within {self._timeout:g} s") from None
        except (pickle.UnpicklingError, EOFError):
            self._output.seek(0)
            last = self._output.read().strip().rpartition("\n")[2]
            raise NoAnswer(f"{self._name} gave no answer: {last or 'its process died'}") from None
        finally:
            self.cancel()
        if isinstance(answer, ShardguardError):
            raise answer
        return answer

    def cancel(self) -> None:
        self._output.close()
        self.answers.close()
        if self.has_ended():
            return  # its id is now 0, which would mean the caller's whole process group
        os.kill(self.pid, signal.SIGKILL)
        for pause in (0.001, 0.002, 0.005, 0.02, 0.1, 0.5):
            time.sleep(pause)
            if self.has_ended():
                return

    def has_ended(self) -> bool:
        """Reaps the child. One that is stuck inside a driver outlives even SIGKILL."""
        if self.pid and os.waitpid(self.pid, os.WNOHANG)[0]:
            self.pid = 0
        return not self.pid


class Helper:
    """Makes one call at a time. While the last one's process cannot be killed, no other is started."""

    def __init__(self, name: str, timeout: float) -> None:
        self.name = name
        self._timeout = timeout
        self._last: Call[Any] | None = None

    def start(self, function: Callable[[], T]) -> Call[T]:
        if self._last and not self._last.has_ended():
            raise NoAnswer(f"{self.name} still hangs, in process {self._last.pid}")
        call = self._last = Call(self.name, self._timeout, function)
        return call

    def call(self, function: Callable[[], T]) -> T:
        return self.start(function).result()
