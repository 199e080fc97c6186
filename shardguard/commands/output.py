"""Tables and JSON. Every cell is text, never markup, whoever chose it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..plan import MIB
from ..text import plain

PIPE_WIDTH = 1000  # so that a row stays one line for grep


class Screen(Console):
    def __init__(self) -> None:
        width = None if sys.stdout.isatty() else PIPE_WIDTH
        super().__init__(width=width, markup=False, emoji=False, highlight=False)

    def say(self, line: str = "", style: str = "") -> None:
        self.print(text(line, style), soft_wrap=True)

    def show(self, rows: RenderableType) -> None:
        """Without the spaces that fill each row to the table's width."""
        with self.capture() as captured:
            self.print(rows)
        for line in captured.get().split("\n")[:-1]:
            print(line.rstrip())


def text(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(plain(str(value)), style)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A header that starts with '>' is that of a column of numbers."""
    names = list(headers)
    made = Table(box=None, pad_edge=False, show_header=any(name.strip(">") for name in names))
    for name in names:
        made.add_column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
    for row in rows:
        made.add_row(*map(text, row))
    return made


def mib(size: int | None) -> str:
    """'3584 MiB', rounded down; '?' for what is unknown."""
    if size is None:
        return "?"
    return f"{size * 100 // MIB / 100:g} MiB" if 0 < size < MIB else f"{size // MIB} MiB"


def print_json(report: object, one_line: bool = False) -> None:
    print(json.dumps(report, indent=None if one_line else 2), flush=True)
