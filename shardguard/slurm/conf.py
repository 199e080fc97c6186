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

# The usual compiled-in default, and the cache of a configless slurmd.
USUAL = (Path("/etc/slurm/slurm.conf"), Path("/run/slurm/conf/slurm.conf"))
FETCHED = Path("(configless)")  # stands for the folder of files that only the controller has
LARGEST = 64 << 20
DEEPEST = 16
INCLUDE = re.compile(r"\s*include\s+(\S+)", re.IGNORECASE)
PAIR = re.compile(r'(?:^|\s)(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')


class Files:
    """The disk, and the files that a configless client has fetched."""

    def __init__(self, fetched: Mapping[str, bytes] | None = None) -> None:
        self._fetched = {FETCHED / name: data for name, data in (fetched or {}).items()}

    def read(self, path: Path) -> str | None:
        """None for a file that does not exist."""
        if FETCHED in path.parents:
            return os.fsdecode(self._fetched[path]) if path in self._fetched else None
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
    def __init__(self, path: Path, files: Files) -> None:
        self.path = path
        self.files = files
        self._pairs: list[tuple[str, str]] = []
        if files.read(path) is None:
            raise SlurmError(f"{path} does not exist; set SLURM_CONF to the cluster's slurm.conf")
        for pair in self._read(path, 0):  # one by one, as an include may use the cluster's name
            self._pairs.append(pair)

    def _read(self, path: Path, depth: int) -> Iterator[tuple[str, str]]:
        text = re.sub(r"(?<!\\)#.*", "", self.files.read(path) or "")
        for line in re.sub(r"\\[ \t\r]*\n", "", text).split("\n"):
            include = INCLUDE.match(line)
            if include and depth < DEEPEST:
                pattern = self.path.parent / include[1].replace("%c", self.get("ClusterName").lower())
                for included in self.files.matching(pattern):
                    yield from self._read(included, depth + 1)
            for key, quoted, bare in PAIR.findall(line):
                yield key.lower(), quoted or bare

    def every(self, key: str) -> list[str]:
        return [value for name, value in self._pairs if name == key.lower()]

    def get(self, key: str) -> str:
        return (self.every(key) or [""])[-1]

    @property
    def plugstack(self) -> Path:
        return self.path.parent / (self.get("PlugStackConfig") or "plugstack.conf")

    @property
    def daemon_uid(self) -> int:
        """Whose slurmd is, and so whose the files in `state_dir` are. Root's, outside a sandbox."""
        name = self.get("SlurmdUser").partition("(")[0]  # scontrol prints root(0)
        try:
            return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
        except (KeyError, ValueError):
            return 0
