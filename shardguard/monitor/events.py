"""`watch --on-event`: the site's command gets each event as JSON, from a thread that no poll waits for."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping

from ..text import quote

MOST_WAITING = 1000
GRACE = 1.0  # seconds that a running command still gets when the service stops
LAST_WORDS = 4096  # bytes of its output, in which to find the last line


class EventCommand:
    """Runs the command for one event at a time, in their order, and kills it after `timeout` seconds."""

    def __init__(self, command: str, timeout: float, log: Callable[[str], None]) -> None:
        self._command, self._timeout, self._log = command, timeout, log
        self._waiting: queue.Queue[Mapping[str, object]] = queue.Queue(MOST_WAITING)
        self._closed = threading.Event()
        # No executor: that imports `logging`, whose fork hook can swallow the service's SIGTERM.
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, event: Mapping[str, object]) -> None:
        try:
            self._waiting.put_nowait(event)
        except queue.Full:
            self._fail(event, f"is {MOST_WAITING} events behind, so this one is dropped")

    def finish(self) -> None:
        """Waits until the command has had every event."""
        self._waiting.join()

    def close(self) -> None:
        """Kills a command that does not end soon, and logs the events that it will not get."""
        self._closed.set()
        self.finish()

    def _fail(self, event: Mapping[str, object], cause: str) -> None:
        self._log(f"event=failed job={event['job']} error: the --on-event command {cause}")

    def _work(self) -> None:
        while True:
            event = self._waiting.get()
            try:
                if cause := self._run(event):
                    self._fail(event, cause)
            except OSError as error:
                with contextlib.suppress(OSError):  # the log itself may be what has failed
                    self._fail(event, f"cannot be run: {error.strerror}")
            finally:
                self._waiting.task_done()

    def _run(self, event: Mapping[str, object]) -> str:
        """Gives what went wrong, or "". It uses files, since a pipe could fill or be held open."""
        if self._closed.is_set():
            return "was not run, since the service is stopping"
        with open(os.memfd_create("event"), "w+b") as given, open(os.memfd_create("output"), "w+b") as output:
            given.write(json.dumps(event).encode() + b"\n")
            given.seek(0)
            process = subprocess.Popen(
                self._command, shell=True, stdin=given, stdout=output, stderr=output, start_new_session=True
            )
            deadline = time.monotonic() + self._timeout
            while process.poll() is None:
                if self._closed.is_set():
                    deadline = min(deadline, time.monotonic() + GRACE)
                if time.monotonic() > deadline:
                    with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # as on a dead file server
                        os.killpg(process.pid, signal.SIGKILL)  # with its children
                        process.wait(1)
                    late = f"did not end within {self._timeout:g} s, and was killed"
                    return "was killed, since the service is stopping" if self._closed.is_set() else late
                time.sleep(0.02)
            start = max(os.fstat(output.fileno()).st_size - LAST_WORDS, 0)
            last = os.fsdecode(os.pread(output.fileno(), LAST_WORDS, start)).strip().rpartition("\n")[2]
        said = f": {quote(last)}" if last else ""
        return f"ended with {process.returncode}{said}" if process.returncode else ""
