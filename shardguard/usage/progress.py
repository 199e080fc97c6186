"""A period is read a day at a time, while a line on the terminal tells how far that has come."""

import sys
from collections.abc import Callable, Iterator

HOUR, DAY = 3600, 86400


def days(start: int, end: int, source: str, jobs: Callable[[], int]) -> Iterator[tuple[int, int]]:
    """Short queries bound the memory of sacct and the servers. `jobs` counts those that have been read."""
    try:
        for first in range(start, end, DAY - 1):  # sacct is asked for one second more
            done = (first - start) / (end - start)
            _show(f"shardguard: read {jobs():,} jobs from {source}, {done:.0%} of the period")
            yield first, min(first + DAY - 1, end)
    finally:
        _show("")


def _show(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
