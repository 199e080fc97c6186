"""Root's writes to `STATE_DIR/NODE`, by the rules of spank/node_dir.c."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from . import job_state

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC


def _is_ours_alone(fd: int) -> bool:
    return job_state.is_protected(os.fstat(fd), os.geteuid())


@contextlib.contextmanager
def own_folder(path: str) -> Iterator[int]:
    """Opens a folder, and makes it if need be. It follows a link only where no user could have put one."""
    fd = os.open("/", FOLDER)
    try:
        for name in filter(None, path.split("/")):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o755, dir_fd=fd)
            parent, fd = fd, os.open(name, FOLDER | (0 if _is_ours_alone(fd) else os.O_NOFOLLOW), dir_fd=fd)
            os.close(parent)
        if not _is_ours_alone(fd):
            raise PermissionError(errno.EPERM, "other users can write to it", path)
        yield fd
    finally:
        os.close(fd)


def why_no_room(node_dir: str, size: int, files: int, daemon_uid: int) -> str:
    """What would keep slurmd from making so many files and bytes there, or "". Any user can ask."""
    there = next(path for path in (Path(node_dir), *Path(node_dir).parents) if path.exists())
    disk = os.statvfs(there)
    blocks, inodes = (disk.f_bavail, disk.f_favail) if daemon_uid else (disk.f_bfree, disk.f_ffree)
    if disk.f_flag & os.ST_RDONLY:
        return "is read-only"
    # A filesystem without a limit gives a total of 0.
    if disk.f_blocks and blocks * disk.f_frsize < size:
        return "is full"
    return "has no free inodes" if disk.f_files and inodes < files else ""


def replace_file(folder: int, name: str, data: bytes, mode: int = 0o644) -> None:
    """A reader sees the old file or the new one, whole."""
    draft = f"{name}.{os.getpid()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            file.write(data)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def sweep(node_dir: str) -> None:
    with own_folder(node_dir) as node:
        job_state.sweep(node)
