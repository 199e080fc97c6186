"""Gives a sandbox its parts: python -m simulator FOLDER [--gpus MIB...] [--prebuilt DIR]

A part is compiled when it is first needed, and kept in the user's cache. A deb or an rpm brings the parts
along, since its machine may have no compiler: python -m simulator FOLDER --prebuild
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from . import SimulatedGpus, build

CONTEXT_MIB = 512  # about what a real context takes
GPU_PARTS = (*build.LIBRARIES, *build.PROGRAMS)
KEPT = "simulated-"  # so that a script which searches the disk for libcuda.so* never finds a kept one


def _cache() -> Path | None:
    """None where it would be another user's, as under `sudo -E`: root must not run what it finds there."""
    digest = hashlib.sha256(repr((platform.machine(), platform.libc_ver())).encode())  # homes are shared
    for path in (*sorted(build.SOURCES.glob("*.[ch]")), Path(build.__file__)):
        digest.update(path.read_bytes())
    top = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(top, "shardguard", digest.hexdigest()[:16]).absolute()
    with contextlib.suppress(OSError):
        found = [part.stat() for part in (folder, *folder.parents) if part.exists()]
        if all(each.st_uid in (0, os.geteuid()) and not each.st_mode & 0o002 for each in found):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            return folder
    return None


def _keep(names: Sequence[str], built: Path, store: Path) -> None:
    with tempfile.TemporaryDirectory(dir=store) as drafts:  # another sandbox may be starting
        for name in names:
            Path(shutil.copy(built / name, drafts)).replace(store / (KEPT + name))


def _provide(names: Sequence[str], make: Callable[[Path], None], folder: Path, prebuilt: Path | None) -> None:
    def take(store: Path | None) -> bool:
        if not store or not all((store / (KEPT + name)).exists() for name in names):
            return False
        for name in names:
            shutil.copy(store / (KEPT + name), folder / name)
        return True

    if not take(prebuilt) and not take(cache := _cache()):
        make(folder)
        if cache:
            with contextlib.suppress(OSError):  # such as a full home
                _keep(names, folder, cache)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m simulator")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gpus", type=int, nargs="+", help="their sizes; without it, the loopback library")
    parser.add_argument("--prebuilt", type=Path, help="a folder that --prebuild may have filled")
    parser.add_argument("--prebuild", action="store_true")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.prebuild:
            build.loopback(scratch)
            build.build(scratch)
            _keep([build.LOOPBACK, *GPU_PARTS], scratch, args.folder)
        elif args.gpus:
            _provide(GPU_PARTS, build.build, scratch, args.prebuilt)
            SimulatedGpus(args.folder, args.gpus, context_mib=CONTEXT_MIB, built=scratch)
        else:
            _provide([build.LOOPBACK], build.loopback, args.folder, args.prebuilt)
            (args.folder / build.LOOPBACK).chmod(0o755)


if __name__ == "__main__":
    try:
        main()
    except (build.BuildError, OSError) as error:
        sys.exit(str(error))
