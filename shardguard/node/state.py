"""Root's writes to `STATE_DIR/NODE`, by the rules of spank/state.c, which describes the jobs' folders."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC


def is_protected(status: os.stat_result, daemon_uid: int) -> bool:
    """Whether only root and slurmd's user can write to the file or folder."""
    return status.st_uid in (0, daemon_uid) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_ours_alone(fd: int) -> bool:
    return is_protected(os.fstat(fd), os.geteuid())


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


def replace_file(folder: int, name: str, data: bytes) -> None:
    """A reader sees the old file or the new one, whole."""
    draft = f".{name}.{os.getpid()}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder), "wb") as file:
            file.write(data)
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft, dir_fd=folder)


def _remove_if_unused(jobs: int, name: str) -> None:
    with contextlib.ExitStack() as opened:
        folder = os.open(name, FOLDER | os.O_NOFOLLOW, dir_fd=jobs)
        opened.callback(os.close, folder)
        lock = os.open("lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)
        opened.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(lock).st_nlink:
            for entry in sorted(os.listdir(folder), key="lock".__eq__):
                os.unlink(entry, dir_fd=folder)
            os.rmdir(name, dir_fd=jobs)


def sweep(node_dir: str) -> None:
    """Removes the folders of jobs whose slurmstepd died before it could."""
    with own_folder(f"{node_dir}/jobs") as jobs:
        for name in filter(str.isdigit, os.listdir(jobs)):
            with contextlib.suppress(OSError):  # in use, or its last step is removing it
                _remove_if_unused(jobs, name)
