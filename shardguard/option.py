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
        self, off: bool = False, procs: int | None = None, layers: tuple[str, ...] = (), quiet: bool = False
    ) -> None:
        self.off = off
        self.procs = procs
        self.layers = layers  # empty for the site's
        self.quiet = quiet


def _take(request: Request, word: str) -> str:
    """Gives what the word is about, which no other may be. Raises ValueError for a bad word."""
    key, _, value = word.partition("=")
    if word in ("off", "on"):
        request.off = word == "off"
        return "off"
    if word == "quiet":
        request.quiet = True
    elif key == "procs" and len(value) <= 5 and is_count(value) and 1 <= int(value) <= MOST_PROCS:
        request.procs = int(value)
    elif key == "layers":
        request.layers = choose_layers(value.split("+"))
    else:
        raise ValueError(word)
    return key


def in_force(*values: str) -> str:
    """The first good one of the values, which come in their order of precedence; or ""."""
    return next(filter(parse, values), "")


def parse(text: str) -> Request | None:
    """'procs=3,layers=env+driver'. None for a bad value."""
    request = Request()
    try:
        topics = [_take(request, word) for word in text.split(",")] if len(text) <= LONGEST else []
    except ValueError:
        return None
    return request if topics and len(set(topics)) == len(topics) else None
