"""Keeps the job's receipt true, for a process whose framework starts to use a GPU."""

import os
from contextlib import suppress

from ..plan import LEDGER
from ..state.ledger import MISSED
from . import driver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_is_noted = False


def _mark_missed(path: str) -> None:
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            os.pwrite(fd, b"\1", 8 * MISSED)
        finally:
            os.close(fd)


def note_use(step: str, env: "Mapping[str, str]") -> None:
    """Without the driver layer's library, the ledger will miss this process, and is told so."""
    global _is_noted
    path = env.get(f"{LEDGER}_{step}") or env.get(LEDGER)
    if _is_noted or not path:
        return
    _is_noted = True
    if not driver.is_guarded():
        _mark_missed(path)
