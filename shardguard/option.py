"""The value of `--shardguard=` and of its twin variable. spank/option.c reads the same syntax."""

from __future__ import annotations

from .settings import choose_layers
from .sizes import is_count

TWIN = "SHARDGUARD"
MOST_PROCS = 65535
LONGEST = 127  # bytes, as in spank/option.h
VALID = (
    f"off, on, quiet, procs=N (1 to {MOST_PROCS}) or layers=A+B (of env, python, driver and view, which "
    "needs driver), or several with commas between them"
)


class Request:
    """What the user asked for."""

    def __init__(
        self,
        off: bool = False,
        procs: int | None = None,
        layers: tuple[str, ...] = (),
        quiet: bool = False,
        on: bool = False,
    ) -> None:
        self.off = off
        self.procs = procs
        self.layers = layers  # empty for the site's
        self.quiet = quiet
        self.on = on  # it also volunteers, where the site only reports


def in_force(*values: str) -> str:
    """The first good one of the values, which come in their order of precedence; or ""."""
    return next(filter(parse, values), "")


def parse(text: str) -> Request | None:
    """'procs=3,layers=env+driver'. None for a bad value."""
    words = text.split(",")
    if not all(word in ("off", "on", "quiet") or word.startswith(("procs=", "layers=")) for word in words):
        return None
    values = dict(word.partition("=")[::2] for word in words)
    if len(text) > LONGEST or len(values) < len(words) or ("off" in words and "on" in words):
        return None
    procs = values.get("procs")
    if procs is not None and not (len(procs) <= 5 and is_count(procs) and 1 <= int(procs) <= MOST_PROCS):
        return None
    try:
        layers = choose_layers(values["layers"].split("+")) if "layers" in values else ()
    except ValueError:
        return None
    return Request("off" in words, int(procs) if procs else None, layers, "quiet" in words, "on" in words)
