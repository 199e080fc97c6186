"""Reads a job's peaks from the bytes of its ledger. guard/ledger.c has the layout.

The job can write anything there, so only its own user reads it.
"""

from ..plan import Gpu

SLOTS, SUMMARIES = 2047, 64
# In words of 8 bytes. A slot and its note have 4 each, and a summary has 8.
MISSED, FIRST_SLOT, FIRST_NOTE, FIRST_SUMMARY = 1, 4, 4 * (SLOTS + 1), 8 * (SLOTS + 1)
TALLY = FIRST_SUMMARY - 4
SIZE = 8 * (FIRST_SUMMARY + 8 * SUMMARIES)
LARGEST = 1 << 50
# A bit of the file's mode: a program has started without the library. Setting it needs no room on the disk,
# works after vfork, and leaves the size 0, which tells that no GPU was used.
UNGUARDED = 0o100

# A summary's flags, as in guard/accounts.h. The hook loads this module for them, so it runs on Python 3.6.
RAN_OUT = 1  # the budget or a framework's cap refused a request
SIZED_ITSELF = 2  # a program took a part of whatever it was given
PARTIAL_STEP = 4  # a step had fewer shards than the job
CROWDED_OUT = 8  # a full card refused what the budget allowed


class Summary:
    """What a job has done on one GPU. Peaks are in bytes, with contexts."""

    def __init__(self, gpu: Gpu, peak: int, process_peak: int, flags: int = 0) -> None:
        self.gpu = gpu  # its `procs` is the most that divided a share, or that used the GPU at once
        self.peak = peak
        self.process_peak = process_peak  # of the largest process
        self.flags = flags


def _has_released_process(words: memoryview) -> bool:
    """A process of 0.1.0 takes a slot, but writes neither a note nor a peak. An odd turn rises at its end."""
    used = range(min(words[0], SLOTS))
    return any(words[FIRST_SLOT + 4 * i] - words[FIRST_NOTE + 4 * i] not in (0, 1) for i in used)


class Tally:
    """The figures for all GPUs together. See `struct ledger_tally` in guard/accounts.h."""

    def __init__(self, data: bytes) -> None:
        words = memoryview(data if len(data) == SIZE else bytes(SIZE)).cast("Q")
        # Whether the summaries have the memory of every process that has joined.
        self.is_complete = len(data) == SIZE and not words[MISSED] and not _has_released_process(words)
        self.need = words[TALLY] if words[TALLY] < LARGEST else 0
        self.stuck, self.unfinished, self.shared_peak = words[TALLY + 1 : TALLY + 4]


def summaries(data: bytes) -> "list[Summary]":
    """One for each GPU that the job has used. Empty for a damaged file."""
    if len(data) != SIZE:
        return []
    words = memoryview(data).cast("Q")
    found = []
    for start in range(FIRST_SUMMARY, len(words), 8):
        name, memory, total, shards, procs, peak, process_peak, flags = words[start : start + 8]
        if not name:
            continue
        if not (
            0 < shards <= total <= memory < LARGEST and 0 < procs < LARGEST and process_peak <= peak < LARGEST
        ):
            return []
        found.append(Summary(Gpu("", "", memory, total, shards, shards, procs), peak, process_peak, flags))
    return found


def is_damaged(data: bytes) -> bool:
    """Whether the job has resized or overwritten it. An unused one is empty, or has only empty summaries."""
    return len(data) not in (0, SIZE) or (any(data[8 * FIRST_SUMMARY :]) and not summaries(data))
