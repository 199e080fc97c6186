"""Folders in the tests' cache that are filled once, in place, for programs that remember their own path."""

import fcntl
import os
import shutil

from tests.helpers.cache import cache_dir


def prepared(name, make):
    """The folder, after `make(folder)` has run to its end. Put the version in the name."""
    folder = cache_dir("programs") / name
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "prepared").exists():
            shutil.rmtree(folder, ignore_errors=True)
            umask = os.umask(0o022)  # the jobs' user runs these
            try:
                make(folder)
            finally:
                os.umask(umask)
            (folder / "prepared").touch()
    return folder
