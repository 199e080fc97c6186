"""Slurm's lists of nodes and of task counts."""

from __future__ import annotations

from ..sizes import is_count

MOST = 65536  # Slurm's own limit on nodes
LONGEST_NAME = 255


def numbers(ranges: str) -> list[str]:
    """'08-10,3' is 08, 09, 10 and 3. Raises ValueError."""
    found: list[str] = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        last = last or first
        if not (is_count(first) and is_count(last)) or len(found) + int(last) - int(first) >= MOST:
            raise ValueError(span)
        found += [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    return found


def expand(text: str) -> list[str]:
    """'n[1-2],r[1-2]x' is n1, n2, r1x and r2x. Empty for a list that is malformed or too long."""
    done: list[str] = []
    growing = [""]
    try:
        for piece in f"{text},[".split("]"):
            literal, bracket, ranges = piece.partition("[")
            tail, *others = literal.split(",")
            if not bracket or len(growing[0]) + len(tail) > LONGEST_NAME:
                return []
            growing = [name + tail for name in growing]
            if others:
                done += growing + others[:-1]
                growing = others[-1:]
            endings = numbers(ranges) if ranges else [""]
            if not endings or len(done) + len(growing) * len(endings) > MOST + 1:
                return []
            growing = [name + ending for name in growing for ending in endings]
    except ValueError:
        return []
    return done if all(done) and growing == [""] else []


def task_counts(text: str) -> list[int]:
    """'2(x3),1' is 2, 2, 2 and 1. Empty for a list that is malformed or too long."""
    counts: list[int] = []
    for entry in text.split(","):
        count, _, times = entry.removesuffix(")").partition("(x")
        if not (is_count(count) and is_count(times or "1")) or len(counts) + int(times or "1") > MOST:
            return []
        counts += [int(count)] * int(times or "1")
    return counts
