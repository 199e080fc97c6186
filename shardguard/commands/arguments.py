"""The values that the command line takes. Each parser names what it expected."""

from __future__ import annotations

import contextlib
import os
import re
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..option import MOST_PROCS
from ..sizes import is_count, is_decimal, parse_size
from ..text import quote

MOST_NODES = 16
MOST_SHARDS = 1024
MOST_DAYS = 3660
DAY = 86400
UNITS = {"m": 60, "h": 3600, "d": DAY, "w": 7 * DAY}


class StandIn(NamedTuple):
    type: str
    shards: int
    memory: int  # 0 where it is not given


def _without_clashes(parser: ArgumentParser, args: Namespace) -> Namespace:
    if args.command == "check" and args.job and args.health:
        parser.error("check takes --job or --health, not both")
    if args.command == "check" and args.job and args.plugstack:
        parser.error("a job runs under the cluster's own line, so check --job takes no --plugstack")
    if args.command == "check" and not args.job and (args.gres or args.partition):
        parser.error("check takes --gres and --partition only with --job")
    if args.command == "fit" and args.flags and args.json:
        parser.error("fit takes --flags or --json, not both")
    if args.command == "status" and args.job and args.me:
        parser.error("status takes a JOBID or --me, not both")
    if args.command == "status" and (args.job or args.me) and args.watch:
        parser.error(
            "--watch is for a node's status, so it takes no JOBID or --me; to follow a job, "
            "run `srun --overlap --jobid=JOBID --pty shardguard status --watch`"
        )
    return args


def parse(parser: ArgumentParser, words: Sequence[str]) -> Namespace:
    """argparse would take the first word after `exec --` for the job's id, so the command is split off."""
    if not words or words[0] != "exec" or words[1:2] in (["-h"], ["--help"]):
        return _without_clashes(parser, parser.parse_args(words))
    if "--" not in words[:-1]:
        parser.error("exec needs a command after --, as in `shardguard exec 123 -- python train.py`")
    end = words.index("--")
    return parser.parse_args(words[:end], Namespace(program=list(words[end + 1 :])))


def shell_line(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("expected a command")
    return text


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


def procs(text: str) -> int:
    return count(text, 1, MOST_PROCS)


def nodes(text: str) -> int:
    return count(text, 1, MOST_NODES)


def job(text: str) -> str:
    """As squeue prints it: '123', '123_4' of an array, or '123+1' of a heterogeneous job."""
    if not re.fullmatch(r"[1-9][0-9]{0,9}([_+][0-9]{1,10})?", text):
        raise ArgumentTypeError(f"expected a job's id, such as 123, 123_4 or 123+1, not {quote(text)}")
    return text


def shards(text: str) -> str:
    if not re.fullmatch(r"shard(:[\w.+-]+)?:[1-9][0-9]{0,8}", text):
        raise ArgumentTypeError(
            f"expected shard[:TYPE]:N, such as shard:2 or shard:a100:1, not {quote(text)}"
        )
    return text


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


def supposed_shards(text: str) -> int:
    return count(text, 2, MOST_SHARDS)
