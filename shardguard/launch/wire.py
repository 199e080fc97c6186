"""The conversation with one task (spank/task.c). A message is lines that end in NUL, then an empty line.

The task sends its local id, then its environment. The first byte of each line that it gets says:

    +NAME=value   set          Utext   tell the user      !text   a fault: change nothing
    -NAME         unset        Atext   tell the admin     ?path   answer y or n: can you read this?
    Cslot         count the launch; see state/launches.py
    Lpath         load the driver layer's library, which then makes the task's own exec
    G             answer with your /proc/self/cgroup, and a NUL
"""

from __future__ import annotations

import posix

from ..record import written

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


class Task:
    def __init__(self, fd: int) -> None:
        """Raises OSError, like the other methods, once the task has gone."""
        self._fd = fd
        data = bytearray()
        while not data.endswith(b"\0\0"):
            data += self._read(1 << 16)
        first, *variables = data[:-2].decode("utf-8", "surrogateescape").split("\0")
        self.local_id = int(first)
        self.env: dict[str, str] = {}
        for variable in variables:
            name, equals, value = variable.partition("=")
            if equals:
                self.env.setdefault(name, value)

    def _read(self, most: int) -> bytes:
        data = posix.read(self._fd, most)
        if not data:
            raise BrokenPipeError
        return data

    def _send(self, lines: Iterable[str]) -> None:
        data = memoryview(("\0".join(lines) + "\0\0").encode("utf-8", "surrogateescape"))
        while data:
            data = data[posix.write(self._fd, data) :]

    def can_open(self, path: str) -> bool:
        self._send(["?" + path])
        return self._read(1) == b"y"

    def cgroups(self) -> str:
        self._send(["G"])
        data = b""
        while not data.endswith(b"\0"):
            data += self._read(1 << 16)
        return data[:-1].decode("utf-8", "surrogateescape")

    def fail(self, cause: str) -> None:
        self._send(["!" + cause.replace("\0", "?")])

    def reply(
        self, env: dict[str, str], for_user: list[str], for_admin: list[str], slots: Iterable[int] = ()
    ) -> None:
        lines = ["-" + name for name in self.env if name not in env]
        lines += [f"+{name}={value}" for name, value in env.items() if self.env.get(name) != value]
        if library := written(env).get("LD_PRELOAD"):
            lines.append("L" + library)
        lines += ["U" + line for line in for_user] + ["A" + line for line in for_admin]
        self._send(lines + [f"C{slot}" for slot in slots])
