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
NOT_IN_PATH = r"\s\"'\u200b-\u201f\ufeff"  # spaces and quotes, also those of word processors and web pages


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

    def __str__(self) -> str:
        return f"Slurm ignores {self.where}, as {self.cause}"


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
    if odd := re.search(f"[{NOT_IN_PATH}]", words[1]):
        return f"its path has {quote(odd[0])} in it; use plain spaces, and no quotes"
    return ""


def _leads_to_us(line: str, folder: Path, files: ConfFiles) -> bool:
    """Whether a line names the plugin, or includes a file that does, when read as its writer meant it."""
    line = re.sub(r"#[^\r]*|\0", "", line)
    patterns = re.findall(f"(?i)include[{NOT_IN_PATH}]+([^{NOT_IN_PATH}]+)", line)
    paths = [path for pattern in patterns for path in files.matching(folder / pattern) if not path.is_dir()]
    return any("shardguard" in (text or "") for text in (line, *map(files.read, paths)))


class Plugstack:
    """The plugins in the order in which Slurm calls them. As for Slurm, a missing file is an empty one."""

    def __init__(self, path: Path, files: ConfFiles) -> None:
        self.path = path
        self.exists = files.read(path) is not None
        self.lines: list[Line] = []
        self.ignored: list[Ignored] = []
        self._read(path, files, ())
        self.ours = [line for line in self.lines if line.is_ours]  # Slurm loads only the first

    def _read(self, path: Path, files: ConfFiles, including: tuple[Path, ...]) -> None:
        if path.resolve() in including:
            raise SlurmError(f"{path} includes itself; remove that include line")
        for number, whole in enumerate((files.read(path) or "").split("\n"), 1):
            where = f"{path}:{number}"
            words = re.findall(r"[^ \t]+", whole[:LONGEST_LINE].partition("\0")[0].partition("#")[0])
            flaw = cause = _flaw(words) if words else ""
            if "\r" in whole.rstrip("\r\0"):
                cause = "carriage returns alone do not end its lines; save the file with Unix line ends"
            if cause or len(whole) > LONGEST_LINE:
                is_wrapped = "=" in "".join(words[:1]) and any(line.is_ours for line in self.lines[-1:])
                is_ours = is_wrapped or _leads_to_us(whole, path.parent, files)
                self.ignored.append(Ignored(where, cause or f"it is cut after {LONGEST_LINE} bytes", is_ours))
            if words and not flaw and words[0] == "include":
                for included in files.matching(path.parent / words[1]):
                    if not included.is_dir():
                        self._read(included, files, (*including, path.resolve()))
            elif words and not flaw:
                self.lines.append(Line(where, words[0] == "required", words[1], words[2:]))
