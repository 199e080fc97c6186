"""The value of `--shardguard=` and of its twin variable. spank/option.c reads the same syntax."""

from __future__ import annotations

from .fields import Fields
from .settings import choose_layers
from .sizes import is_count, parse_size

TWIN = "SHARDGUARD"
MOST_PROCS = 65535
ANY_SIZE = 1 << 60
LONGEST = 127  # bytes, as in spank/option.h
PLAIN, WITH_VALUE = ("off", "on", "quiet", "grow"), ("procs=", "layers=", "grow=")
VALID = (
    f"off, on, quiet, procs=N (1 to {MOST_PROCS}) or layers=A+B (of env, python, driver and view, which "
    "needs driver), grow or grow=SIZE (such as 20G), or several with commas between them"
)


class Request(Fields):
    """What the user asked for."""

    off: bool = False
    procs: int | None = None
    layers: tuple[str, ...] = ()  # empty for the site's
    quiet: bool = False
    on: bool = False  # it also volunteers, where the site only reports
    grow: int | None = None  # the largest budget that the job may grow to, in bytes


def _size(text: str) -> int:
    """Only the forms that spank/option.c takes too."""
    if not all(is_count(digits) and len(digits) <= 6 for digits in text.rstrip("kKmMgGiIbB").split(".")):
        raise ValueError(text)
    return parse_size(text)


def parse(text: str) -> Request | None:
    """'procs=3,layers=env+driver'. None for a bad value."""
    words = text.split(",")
    if not all(word in PLAIN or word.startswith(WITH_VALUE) for word in words):
        return None
    values = dict(word.partition("=")[::2] for word in words)
    if len(text) > LONGEST or len(values) < len(words) or ("off" in words and "on" in words):
        return None
    procs = values.get("procs")
    if procs is not None and not (len(procs) <= 5 and is_count(procs) and 1 <= int(procs) <= MOST_PROCS):
        return None
    try:
        layers = choose_layers(values["layers"].split("+")) if "layers" in values else ()
        grow = ANY_SIZE if "grow" in words else _size(values["grow"]) if "grow" in values else None
    except ValueError:
        return None
    count = int(procs) if procs else None
    return Request("off" in words, count, layers, "quiet" in words, "on" in words, grow)
