"""plugstack.conf, read exactly as Slurm reads it: what Slurm ignores is not taken for a plugin here.

    optional /usr/local/lib/slurm/spank_shardguard.so mode=report     # a comment
    include /etc/slurm/plugstack.conf.d/*.conf

Only spaces and tabs separate words. There are no quotes and no continuation lines.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import SlurmError
from ..text import quote
from .conf import ConfFiles

KEYWORDS = ("required", "optional", "include")
LONGEST_LINE = 4095  # Slurm reads the rest as a line of its own


class Line(NamedTuple):
    where: str  # FILE:NUMBER
    required: bool
    plugin: str
    words: list[str]

    @property
    def is_ours(self) -> bool:
        return "shardguard" in self.plugin.rpartition("/")[2]


class Ignored(NamedTuple):
    where: str
    cause: str
    is_ours: bool


def _flaw(words: list[str]) -> str:
    first = words[0]
    if first.startswith("\ufeff"):
        return "it starts with a byte order mark; save the file as plain UTF-8"
    if first.startswith(("\udcff\udcfe", "\udcfe\udcff")):
        return "the file is in UTF-16; save it as plain UTF-8"
    if first == "\r":
        return "it is a carriage return alone; save the file with Unix line ends"
    if first not in KEYWORDS:
        return f"it starts with {quote(first)}, not with required, optional or include"
    if len(words) == 1:
        return f"{first} has no path after it"
    if words[1].endswith("\r"):
        return "its path ends in a carriage return; save the file with Unix line ends"
    return ""


class Plugstack:
    """The plugins in the order in which Slurm calls them. As for Slurm, a missing file is an empty one."""

    def __init__(self, path: Path, files: ConfFiles) -> None:
        self.path = path
        self.exists = files.read(path) is not None
        self.lines: list[Line] = []
        self.ignored: list[Ignored] = []
        self._read(path, files, ())

    def _read(self, path: Path, files: ConfFiles, including: tuple[Path, ...]) -> None:
        if path.resolve() in including:
            raise SlurmError(f"{path} includes itself; remove that include line")
        for number, whole in enumerate((files.read(path) or "").split("\n"), 1):
            where = f"{path}:{number}"
            words = re.findall(r"[^ \t]+", whole[:LONGEST_LINE].partition("\0")[0].partition("#")[0])
            mentions_us = "shardguard" in whole.partition("#")[0].replace("\0", "")
            if len(whole) > LONGEST_LINE:
                self.ignored.append(Ignored(where, f"it is cut after {LONGEST_LINE} bytes", mentions_us))
            if "\r" in whole.rstrip("\r\0"):
                cause = "carriage returns alone do not end its lines; save the file with Unix line ends"
                self.ignored.append(Ignored(where, cause, "shardguard" in whole))
            if words and (flaw := _flaw(words)):
                self.ignored.append(Ignored(where, flaw, mentions_us))
            elif words and words[0] == "include":
                for included in files.matching(path.parent / words[1]):
                    if not included.is_dir():
                        self._read(included, files, (*including, path.resolve()))
            elif words:
                self.lines.append(Line(where, words[0] == "required", words[1], words[2:]))

    @property
    def ours(self) -> list[Line]:
        """Slurm loads only the first."""
        return [line for line in self.lines if line.is_ours]
