"""The value of `--shardguard=` and of its twin variable. spank/option.c reads the same syntax."""

from __future__ import annotations

from .sizes import is_count

TWIN = "SHARDGUARD"
MOST_PROCS = 65535
VALID = f"off, on or procs=N (1 to {MOST_PROCS})"


class Request:
    """What the user asked for."""

    def __init__(self, off: bool = False, procs: int | None = None) -> None:
        self.off = off
        self.procs = procs


def parse(text: str) -> Request | None:
    """None for a bad value."""
    if text in ("off", "on"):
        return Request(off=text == "off")
    key, _, count = text.partition("=")
    if key == "procs" and len(count) <= 5 and is_count(count) and 1 <= int(count) <= MOST_PROCS:
        return Request(procs=int(count))
    return None
