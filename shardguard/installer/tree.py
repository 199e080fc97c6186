"""Puts an installation's files in place while jobs are starting from them."""

from __future__ import annotations

import filecmp
import os
import shutil
import time
from pathlib import Path

from ..installation import Installation

ENTRY = "hook/__init__.py"
LOADING_SECONDS = 3  # the hook loads in about a hundredth of this

DIVERSION = """\
# An installation is under way, or was interrupted. Until one ends, the hook comes from a copy.
import sys

_top = sys.modules[__name__.partition(".")[0]]
_usual, _top.__path__, __path__ = _top.__path__, [{copy!r}], [{copy!r} + "/hook"]
try:
    with open(__path__[0] + "/__init__.py", "rb") as _file:
        exec(_file.read())
finally:
    _top.__path__ = _usual
"""


def _make_folder(folder: Path) -> None:
    """Makes what is missing of it, open to all users whatever the umask or a default ACL says."""
    for part in reversed([folder, *folder.parents]):
        if not part.exists():
            part.mkdir()
            part.chmod(0o755)


def write(path: Path, text: str) -> None:
    """A script is made executable, since an archive may have lost the mode of its source."""
    _make_folder(path.parent)
    path.write_bytes(os.fsencode(text))
    path.chmod(0o755 if text.startswith("#!") else 0o644)


def place(source: Path, target: Path) -> None:
    """A running program keeps the old file, and one that starts gets the old or the new one, whole."""
    _make_folder(target.parent)
    draft = target.with_name(f".{target.name}.new")
    try:
        shutil.copyfile(source, draft)
        status = source.stat()
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))  # which byte code is checked against
        draft.chmod(0o755 if status.st_mode & 0o100 else 0o644)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def files_in(folder: Path) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _divert_hook(installed: Path, new: Path) -> bool:
    """The hook is some thirty modules, which must be of one release. Every release enters it through ENTRY.

    So if `new` differs, ENTRY is pointed at a whole copy of it, until ENTRY itself is replaced.
    """
    files = {name: path for name, path in files_in(new).items() if not name.startswith("sources/")}
    modules = [name for name in files if name.endswith(".py")]
    if not (installed / ENTRY).exists() or filecmp.cmpfiles(installed, new, modules, False)[0] == modules:
        return False
    copy = installed.with_name(f"shardguard-{os.urandom(4).hex()}")  # an earlier one may be in use
    for name, path in files.items():
        place(path, copy / name)
    diversion = new.with_name("diversion.py")
    diversion.write_text(DIVERSION.format(copy=str(copy)))
    place(diversion, installed / ENTRY)
    return True


def replace(installation: Installation, stage: Installation, own: list[Path]) -> None:
    """What loads other files comes after them, so the plugin is last. Folders in `own` keep nothing else."""
    new = stage.packages / "shardguard"
    last = [new / ENTRY, stage.manifest, stage.command, *stage.loaded, stage.plugin]
    sources = [path for path in files_in(stage.prefix).values() if path not in last] + last
    files = {installation.prefix / path.relative_to(stage.prefix): path for path in sources}
    pause = LOADING_SECONDS if _divert_hook(installation.packages / "shardguard", new) else 0
    time.sleep(pause)  # for the Pythons that have read the old ENTRY
    for target, source in files.items():
        place(source, target)
    time.sleep(pause)  # for those that were sent to the copy, which goes next
    for path in sorted((path for folder in own for path in folder.rglob("*")), reverse=True):
        if path.is_symlink() or not path.is_dir():
            if path not in files:
                path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()
