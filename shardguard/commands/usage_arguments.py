"""The arguments of `shardguard usage`."""

from __future__ import annotations

import argparse
import contextlib
import re
import time
from urllib.parse import urlsplit

from ..text import quote
from . import arguments

UNITS = {"m": 60, "h": 3600, "d": arguments.DAY, "w": 7 * arguments.DAY}
MOST_DAYS = 3660
MOST_SHARDS = 1024


def since(text: str) -> int:
    """The time that '30d', '12h' or '2026-01-31' stands for."""
    now, start = int(time.time()), 0
    if found := re.fullmatch(r"([0-9]{1,9})([mhdw])", text):
        start = now - int(found[1]) * UNITS[found[2]]
    elif re.fullmatch(r"2[0-9]{3}-[0-9]{2}-[0-9]{2}", text):
        with contextlib.suppress(ValueError):
            start = int(time.mktime(time.strptime(text, "%Y-%m-%d")))
    if not 0 < now - start <= MOST_DAYS * arguments.DAY:
        raise argparse.ArgumentTypeError(
            f"expected 90m, 12h, 30d, 4w or a date like 2026-01-31, in the last ten years, not {quote(text)}"
        )
    return start


def url(text: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        if "@" in parts.netloc:
            raise argparse.ArgumentTypeError(
                "expected a URL without a password, which `ps` would show to all"
            )
        is_plain = re.fullmatch(r"[!-~]+", text) and not set("?#") & set(text)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    raise argparse.ArgumentTypeError(f"expected a URL such as http://prometheus:9090, not {quote(text)}")


def shards(text: str) -> int:
    return arguments.count(text, 2, MOST_SHARDS)


def add_to(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("job", nargs="?", type=arguments.job, metavar="JOBID", help="default: a report on all jobs")
    add("--since", type=since, default="30d", metavar="WHEN", help="12h, 4w or 2026-01-31 (default: 30d)")
    add(
        "--by",
        choices=("user", "account", "partition", "job"),
        default="user",
        help="how to group the jobs; job needs --csv (default: user)",
    )
    add("--prometheus", type=url, metavar="URL", help="take the peaks from the series of `shardguard watch`")
    add(
        "--shards",
        type=shards,
        default=4,
        metavar="N",
        help="to suppose for a GPU that has none (default: 4)",
    )
    add("--plugstack", type=arguments.path, metavar="FILE", help="read this instead of the cluster's own")
    add(
        "--timeout",
        type=arguments.seconds,
        default=300.0,
        metavar="SECONDS",
        help="how long to wait for each query, which covers a day (default: 300)",
    )
    form = command.add_mutually_exclusive_group().add_argument
    form("--json", action="store_true", help="print JSON instead of a table")
    form("--csv", action="store_true", help="print CSV instead of a table")
    add("--html", type=arguments.path, metavar="FILE", help="also write the report as a page with plots")
    command.set_defaults(refuse=command.error)
