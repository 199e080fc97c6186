"""`STATE_DIR/NODE/launches`: how the node's shard steps have started, and how its jobs have ended.

It is an array of 32-bit counters in the machine's byte order, one for each of SLOTS. spank/node_dir.c adds.
"""

from __future__ import annotations

import posix

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .account import Account

PATHS = ("warm", "embedded")
RAN_AFTER_FAULT = "uncapped_after_fault"  # also a step that has its caps, and no ledger
FAULTS = (RAN_AFTER_FAULT, "failed_after_fault")
NO_RECORD = "no_record"
# A job counts in the first that holds. It counts again if a later step of salloc changes which that is.
ENDS = ("ended_at_cap", "ended_over_budget", "ended_idle", "ended_within_budget", "ended_unmeasured")
# Steps of several releases count in one file, so a new name goes last. spank/plugin.h has the first four.
SLOTS = (
    *PATHS,
    *FAULTS,
    NO_RECORD,
    "capped",
    # The keys of budget.REASONS:
    "no_shards",
    "slurm_enforces",
    "whole_gpu",
    "exempt_user",
    "exempt_account",
    "exempt_qos",
    "opted_out",
    "other_partition",
    "report_mode",
    *ENDS,
)
FILE_SIZE = 256  # as in spank/node_dir.c
OUTCOMES = tuple(name for name in SLOTS if name not in (*PATHS, NO_RECORD, *ENDS))


def slots(reason: str, has_record: bool) -> list[int]:
    """Those in which a decision counts. `reason` may also be one of FAULTS."""
    return [SLOTS.index(reason or "capped")] + [SLOTS.index(NO_RECORD)] * (not has_record)


def end_slot(account: Account) -> int:
    holds = (account.refused, account.is_over, account.used == "no", account.used == "yes", True)
    return SLOTS.index(ENDS[holds.index(True)])


def reserve(node_folder: int) -> None:
    """Gives the file its block early, so that the faults of a full `state_dir` can be counted."""
    flags = posix.O_RDWR | posix.O_CREAT | posix.O_NOFOLLOW | posix.O_NONBLOCK
    with open(posix.open("launches", flags, 0o644, dir_fd=node_folder), "rb") as file:
        posix.fchmod(file.fileno(), 0o644)
        posix.posix_fallocate(file.fileno(), 0, FILE_SIZE)


def read(state_dir: str, node: str) -> dict[str, int]:
    """All are 0 before the first launch. Empty where the file cannot be read."""
    size, data = 4 * len(SLOTS), b""
    try:
        flags = posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK
        with open(posix.open(f"{state_dir}/{node}/launches", flags), "rb") as file:
            data = file.read(size) or b""
    except FileNotFoundError:
        pass
    except OSError:
        return {}
    return dict(zip(SLOTS, memoryview(data.ljust(size, b"\0")).cast("I")))
