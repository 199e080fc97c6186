"""Descriptors over a Unix socket. The modules `socket` and `array` take too long to import."""

from __future__ import annotations

import _socket
import sys

MOST = 2  # in one message
# The mailbox's messages: the lock of the job's folder, and the first task's standard error.
LOCK, OUTPUT = b"l", b"e"


def send(channel: int, data: bytes, fd: int) -> None:
    end = _socket.socket(fileno=channel)
    try:
        end.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))])
    finally:
        end.detach()


def receive(channel: int) -> tuple[bytes, list[int]]:
    """Both are empty at the channel's end, and where nothing has come in the time that it blocks."""
    end = _socket.socket(fileno=channel)
    try:
        data, control, _, _ = end.recvmsg(16, _socket.CMSG_SPACE(4 * MOST), _socket.MSG_CMSG_CLOEXEC)
    except (BlockingIOError, ConnectionError):
        return b"", []
    finally:
        end.detach()
    return data, [fd for _, _, fds in control for fd in memoryview(fds).cast("i")]
