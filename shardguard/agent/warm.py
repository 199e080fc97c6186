"""Keeps spank/warm.c's program running and reachable, at the socket `STATE_DIR/NODE/agent`."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import subprocess
import time

from ..errors import SetupError
from ..installation import Installation
from ..state import writes

SOCKET = "agent"  # as in spank/handoff.c
START_TIMEOUT = 5.0  # seconds, as are the others
TEST_TIMEOUT = 3.0
FIRST_PAUSE, LAST_PAUSE = 0.5, 60.0
LONGEST_ANSWER = 8192


def identity(installation: Installation) -> str:
    """As `policy_identity` in spank/policy.c gives it; "" where there is no policy."""
    try:
        policy = installation.policy.stat()
    except OSError:
        return ""
    return f"{os.path.realpath(installation.library)} {policy.st_ino} {policy.st_mtime_ns}"


def serves(node_dir: str, timeout: float) -> str:
    """The identity of the installation whose steps the agent takes. Only root can ask. Raises OSError."""
    with contextlib.ExitStack() as opened:
        folder = os.open(node_dir, writes.FOLDER)
        opened.callback(os.close, folder)
        agent = opened.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        agent.settimeout(timeout)
        agent.connect(f"/proc/self/fd/{folder}/{SOCKET}")
        agent.send(b"?")  # which it refuses, like any request that it does not understand
        return os.fsdecode(agent.recv(LONGEST_ANSWER)[1:])


class WarmPolicy:
    def __init__(self, installation: Installation) -> None:
        self._installation = installation
        self._process: subprocess.Popen[bytes] | None = None
        self._socket, self._touched = 0, 0  # its inode, and its time when it was last known to answer
        self._pause, self._due = FIRST_PAUSE, 0.0

    def _failure(self, node_dir: str) -> str:
        """A step that has waited for it in vain touches its socket. Then it is tested, with more patience."""
        if self._process and self._process.poll() is not None:
            return f"it ended with {self._process.returncode}"
        try:
            status = os.lstat(f"{node_dir}/{SOCKET}")
            if status.st_ino != self._socket:
                return "its socket has gone"
            if status.st_mtime_ns != self._touched:
                serves(node_dir, TEST_TIMEOUT)
        except OSError as error:
            return "its socket has gone" if isinstance(error, FileNotFoundError) else "it does not answer"
        self._touched = status.st_mtime_ns
        return ""

    def tend(self, node_dir: str) -> str:
        """Gives the failure for which it was stopped, if any. The same call or a later one starts it.

        Raises OSError or SetupError where it cannot be started, and then tries less and less often.
        """
        failure = self._failure(node_dir) if self._process else ""
        if failure:
            self.stop()
        if self._process or time.monotonic() < self._due:
            return failure
        self._due, self._pause = time.monotonic() + self._pause, min(2 * self._pause, LAST_PAUSE)
        try:
            with writes.own_folder(node_dir) as folder:
                self._start(f"/proc/self/fd/{folder}")
        except BaseException:
            self.stop()
            raise
        self._pause = FIRST_PAUSE
        return failure

    def _start(self, folder: str) -> None:
        """The socket gets its name only once the policy is loaded, so that no step waits for that."""
        draft = f"{folder}/.{SOCKET}.{os.getpid()}"
        program, library = self._installation.warm_policy, os.path.realpath(self._installation.library)
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(draft)
                os.chmod(draft, 0o600)
                listener.listen(socket.SOMAXCONN)
                self._process = subprocess.Popen(
                    [str(program), library], stdin=listener.fileno(), stdout=subprocess.PIPE
                )
            assert self._process.stdout
            with self._process.stdout as output:
                has_spoken = select.select([output], [], [], START_TIMEOUT)[0]
                said = os.read(output.fileno(), LONGEST_ANSWER) if has_spoken else b"it hangs"
            if said != b"ready\n":
                raise SetupError(os.fsdecode(said).strip() or "it crashed")
            status = os.lstat(draft)
            self._socket, self._touched = status.st_ino, status.st_mtime_ns
            os.replace(draft, f"{folder}/{SOCKET}")
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)

    def stop(self) -> None:
        """Its waiting child ends with it. A child that has taken a step does not."""
        if self._process:
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
        self._process = None
