"""Keeps the job's receipt true, for a process whose framework starts to use a GPU."""

import os
from collections.abc import Mapping
from contextlib import suppress

from ..plan import LEDGER
from ..state.ledger import MISSED
from . import driver


def note_use(step: str, env: "Mapping[str, str]") -> None:
    """Without the driver layer's library, the ledger will miss this process, and is told so."""
    path = env.get(f"{LEDGER}_{step}") or env.get(LEDGER)
    if path and not driver.is_guarded():
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(path, flags), "wb") as file:
            os.pwrite(file.fileno(), b"\1", 8 * MISSED)
