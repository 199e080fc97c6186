"""The hook never raises into a job. It says, once for each framework, that it could not cap it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .driver import is_guarded

_told: "set[str]" = set()


def tell(topic: str, line: str) -> None:
    """Once for each topic."""
    if topic not in _told:
        _told.add(topic)
        with suppress(OSError):
            os.write(2, f"shardguard: {line}\n".encode(errors="replace"))


def not_capped(what: str, why: str) -> None:
    tell(what, f"{what} is not capped: {why}")


def escapes(what: str, why: str) -> None:
    """For a program's choice that takes its memory past the framework's limit, but not past the driver's."""
    if not is_guarded():
        not_capped(what, why)


@contextmanager
def contained(what: str) -> "Iterator[None]":
    """Around our own code, never around the call that the program asked for. Also a decorator."""
    try:
        yield
    except Exception as error:
        lines = str(error).splitlines() or [""]
        not_capped(what, f"{type(error).__name__}: {lines[0][:200]}")
