"""One line on a terminal's standard error, which tells how far the queries have come."""

import sys


def show(jobs: int, source: str, done: float) -> None:
    _rewrite(f"shardguard: read {jobs:,} jobs from {source}, {done:.0%} of the period")


def clear() -> None:
    _rewrite("")


def _rewrite(line: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
