"""slurm.conf and the files beside it, read without the controller where they are on disk."""

from __future__ import annotations

import fnmatch
import glob
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import SlurmError
from ..inventory.inventory import stamp

# The usual compiled-in default, and the cache of a configless slurmd.
USUAL = (Path("/etc/slurm/slurm.conf"), Path("/run/slurm/conf/slurm.conf"))
FETCHED = Path("(configless)")  # stands for the folder of files that only the controller has
LARGEST = 64 << 20
DEEPEST = 16
INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
PAIR = re.compile(r'(?:^|\s)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
BARE_RETURN = re.compile(r"\r[ \t]*(?:\w+\s*=|include\s)", re.IGNORECASE)  # Slurm ends lines only at \n


def pairs(line: str) -> list[tuple[str, str]]:
    """'NodeName=n1 Reason="a b"' is [('nodename', 'n1'), ('reason', 'a b')]."""
    return [(key.lower(), quoted or bare) for key, quoted, bare in PAIR.findall(line)]


def idle_cgroup_plugin(release: tuple[int, int]) -> str:
    """The CgroupPlugin under which slurmd starts without touching a cgroup. "disabled" came with 24.05."""
    return "disabled" if release >= (24, 5) else "cgroup/v1"


class ConfFiles:
    """The disk, and the files that a configless client has fetched."""

    def __init__(self, fetched: Mapping[str, bytes] | None = None) -> None:
        self._fetched = {FETCHED / name: data for name, data in (fetched or {}).items()}
        self.stamps: dict[str, str] = {}  # each file's state before its first read

    def read(self, path: Path) -> str | None:
        """None for a file that does not exist."""
        if FETCHED in path.parents:
            return os.fsdecode(self._fetched[path]) if path in self._fetched else None
        self.stamps.setdefault(str(path), stamp(str(path)))
        try:
            with open(path, "rb") as file:
                return os.fsdecode(file.read(LARGEST))
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise SlurmError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None

    def matching(self, pattern: Path) -> list[Path]:
        if FETCHED in pattern.parents:
            return sorted(path for path in self._fetched if fnmatch.fnmatchcase(str(path), str(pattern)))
        return [] if "\0" in str(pattern) else list(map(Path, sorted(glob.glob(str(pattern)))))


def on_disk() -> Path | None:
    named = os.environ.get("SLURM_CONF")
    return Path(named).absolute() if named else next((path for path in USUAL if path.exists()), None)


class SlurmConf:
    def __init__(self, path: Path, files: ConfFiles, release: tuple[int, int] | None = None) -> None:
        """Slurm's `release` matters only where a nested Include could mean either of two files."""
        self.path = path
        self.files = files
        self._is_old = release is not None and release < (23, 2)
        self.lines: list[str] = []
        self.missing: list[Path] = []  # the included files that do not exist; slurmd refuses to start then
        self._values: dict[str, list[str]] = {}
        self._garbled: list[str] = []
        text = files.read(path)
        if text is None:
            raise SlurmError(f"{path} does not exist; set SLURM_CONF to the cluster's slurm.conf")
        for line in self._expand(text, (path,)):  # one by one, as an include may use the cluster's name
            self.lines.append(line)
            for key, value in pairs(line):
                self._values.setdefault(key, []).append(value)
        missing = [f"{path} includes {file}, which does not exist" for file in self.missing]
        empty = [] if self._values else [f"{path} has no settings; restore it, or correct SLURM_CONF"]
        self.flaws = [*self._garbled, *missing] or empty  # why Slurm cannot use it
        self.plugstack = path.parent / (self.get("PlugStackConfig") or "plugstack.conf")
        self.has_slurmdbd = "slurmdbd" in self.get("AccountingStorageType")
        # Whether users may see only their own jobs. Like Slurm, this looks for parts of words.
        self.hides_jobs = any(word in self.get("PrivateData").lower() for word in ("job", "all"))

    def lines_of(self, name: str) -> list[str] | None:
        """The lines of another of Slurm's files, such as gres.conf. None where it does not exist."""
        path = self.path.with_name(name)
        text = self.files.read(path)
        return None if text is None else list(self._expand(text, (path,)))

    def _expand(self, text: str, including: tuple[Path, ...]) -> Iterator[str]:
        """Drops comments, joins continued lines, and puts each included file in place of its Include."""
        if BARE_RETURN.search(text):
            self._garbled.append(f"{including[-1]} has bare carriage returns; save it with Unix line ends")
        if text.startswith("\ufeff"):
            self._garbled.append(f"{including[-1]} starts with a byte order mark; save it without one")
        for line in re.sub(r"\\[ \t\r]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).split("\n"):
            include = INCLUDE.match(line)
            if not include:
                yield line
            elif len(including) <= DEEPEST and "*" not in include[1]:  # Slurm does not expand a wildcard
                yield from self._include(include[1].replace("%c", self.get("ClusterName").lower()), including)

    def _include(self, name: str, including: tuple[Path, ...]) -> Iterator[str]:
        # A relative name starts at slurm.conf's folder. In Slurm 22.05 it starts at the including file's.
        folders = [self.path.parent, including[-1].parent]
        for path in dict.fromkeys(folder / name for folder in (folders[::-1] if self._is_old else folders)):
            text = self.files.read(path)
            if text is not None:
                yield from () if path in including else self._expand(text, (*including, path))
                return
        self.missing.append(self.path.parent / name)

    def every(self, key: str) -> list[str]:
        return self._values.get(key.lower(), [])

    def get(self, key: str) -> str:
        return (self.every(key) or [""])[-1]

    @property
    def daemon_uid(self) -> int:
        """Whose slurmd is, and so whose the files in `state_dir` are. Root's, outside a sandbox."""
        name = self.get("SlurmdUser").partition("(")[0]  # scontrol prints root(0)
        try:
            return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
        except (KeyError, ValueError):
            return 0


def may_hide_jobs(path: Path, files: ConfFiles, release: tuple[int, int] | None = None) -> bool:
    """By slurm.conf as it is now. PrivateData could be in a part that is missing or garbled."""
    try:
        now = SlurmConf(path, files, release)
    except SlurmError:
        return True
    return now.hides_jobs or bool(now.flaws)
