"""The values that the command line takes. Each parser names what it expected."""

import contextlib
import os
import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..sizes import is_count, is_decimal, parse_size
from ..text import quote

MOST_DAYS = 3660
DAY = 86400
UNITS = {"m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}


class StandIn(NamedTuple):
    type: str
    shards: int
    memory: int  # 0 where it is not given


def parse(parser: ArgumentParser, words: Sequence[str]) -> Namespace:
    """argparse would take the first word after `exec --` for the job's id, so the command is split off."""
    if words and words[0] == "exec" and words[1:2] not in (["-h"], ["--help"]):
        if "--" not in words[:-1]:
            parser.error("exec needs a command after --, as in `shardguard exec 123 -- python train.py`")
        end = words.index("--")
        return parser.parse_args(words[:end], Namespace(program=list(words[end + 1 :])))
    args = parser.parse_args(words)
    if args.command == "check" and args.job and args.plugstack:
        parser.error("a job runs under the cluster's own line, so check --job takes no --plugstack")
    if args.command == "check" and not args.job and (args.gres or args.partition):
        parser.error("check takes --gres and --partition only with --job")
    return args


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ArgumentTypeError(f"expected {expected}, not {quote(text)}")
        return text

    return check


job = _matching(r"[1-9][0-9]{0,9}([_+][0-9]{1,10})?", "a job's id, such as 123, 123_4 or 123+1")
shards = _matching(r"shard(:[\w.+-]+)?:[1-9][0-9]{0,8}", "shard[:TYPE]:N, such as shard:2 or shard:a100:1")
shell_line = _matching(r"(?s)\s*\S.*", "a command")


def names(text: str) -> list[str]:
    if not all(text.split(",")):
        raise ArgumentTypeError(f"expected names with commas between them, not {quote(text)}")
    return text.split(",")


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("expected a path")
    return Path(os.path.abspath(os.path.expanduser(text)))


def seconds(text: str) -> float:
    if not is_decimal(text) or not 0 < float(text) <= 7 * DAY:
        raise ArgumentTypeError(f"expected seconds, above 0 and at most {7 * DAY}, not {quote(text)}")
    return float(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{error}, not {quote(text)}") from None


def positive_size(text: str) -> int:
    if not size(text):
        raise ArgumentTypeError("expected a size above 0")
    return size(text)


def count(text: str, least: int, most: int, what: str = "a whole number") -> int:
    if not is_count(text) or not least <= int(text) <= most:
        raise ArgumentTypeError(f"expected {what} from {least} to {most}, not {quote(text)}")
    return int(text)


def up_to(most: int, least: int = 1) -> Callable[[str], int]:
    return lambda text: count(text, least, most)


def address(text: str) -> tuple[str, int]:
    """'9874', '0.0.0.0:9874' or '[::1]:9874'. Without a host it is loopback."""
    host, _, port = text.rpartition(":")
    return host.strip("[]") or "127.0.0.1", count(port, 1, 65535, "a port")


def gpu(text: str) -> StandIn:
    """'a100:8:80G' or 't4:2'."""
    found = re.fullmatch(r"([A-Za-z][A-Za-z0-9_.-]{0,63}):([^:]*)(?::([^:]*))?", text)
    if not found:
        raise ArgumentTypeError(f"expected TYPE:SHARDS[:SIZE], such as a100:8:80G, not {quote(text)}")
    memory = 0 if found[3] is None else positive_size(found[3])
    return StandIn(found[1].lower(), count(found[2], 0, 1 << 20, "a shard count"), memory)


def since(text: str) -> int:
    """The time that '30d', '12h' or '2026-01-31' stands for."""
    now, start = int(time.time()), 0
    if found := re.fullmatch(r"([0-9]{1,9})([mhdw])", text):
        start = now - int(found[1]) * UNITS[found[2]]
    elif re.fullmatch(r"2[0-9]{3}-[0-9]{2}-[0-9]{2}", text):
        with contextlib.suppress(ValueError):
            start = int(time.mktime(time.strptime(text, "%Y-%m-%d")))
    if not 0 < now - start <= MOST_DAYS * DAY:
        raise ArgumentTypeError(
            f"expected 90m, 12h, 30d, 4w or a date like 2026-01-31, in the last ten years, not {quote(text)}"
        )
    return start


def url(text: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        if "@" in parts.netloc:
            raise ArgumentTypeError("expected a URL without a password, which `ps` would show to all")
        is_plain = re.fullmatch(r"[!-~]+", text) and not set("?#") & set(text)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    raise ArgumentTypeError(f"expected a URL such as http://prometheus:9090, not {quote(text)}")
