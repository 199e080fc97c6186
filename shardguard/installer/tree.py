"""Putting files in place while jobs are starting from them."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def make_folder(folder: Path) -> None:
    """Makes what is missing of it, open to all users whatever the umask."""
    for part in reversed([folder, *folder.parents]):
        if not part.exists():
            part.mkdir()
            part.chmod(0o755)


def write(path: Path, data: bytes) -> None:
    """A script is made executable, since an archive may have lost the mode of its source."""
    make_folder(path.parent)
    path.write_bytes(data)
    path.chmod(0o755 if data.startswith(b"#!") else 0o644)


def place(source: Path, target: Path) -> None:
    """A running program keeps the old file, and one that starts gets the old or the new one, whole."""
    make_folder(target.parent)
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


def prune(folder: Path, wanted: set[Path]) -> None:
    """Removes what an earlier release left in a folder that is ours alone."""
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_symlink() or not path.is_dir():
            if path not in wanted:
                path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()
