"""The hook never raises into a job. It says, once for each framework, that it could not cap it."""

import os
from contextlib import contextmanager, suppress

from ..plan import LEDGER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_told: "set[str]" = set()


def not_capped(what: str, why: str) -> None:
    if what not in _told:
        _told.add(what)
        with suppress(OSError):
            os.write(2, f"shardguard: {what} is not capped: {why}\n".encode(errors="replace"))


def escapes(what: str, why: str) -> None:
    """For a program's choice that takes its memory past the framework's limit, but not past the driver's."""
    if LEDGER not in os.environ:
        not_capped(what, why)


@contextmanager
def contained(what: str) -> "Iterator[None]":
    """Around our own code, never around the call that the program asked for. Also a decorator."""
    try:
        yield
    except Exception as error:
        lines = str(error).splitlines() or [""]
        not_capped(what, f"{type(error).__name__}: {lines[0][:200]}")
