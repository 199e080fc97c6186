"""Compiles the sandbox's simulated GPU ahead of time: a machine with a deb may have no compiler."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path

from ..installation import Installation
from ..sandbox.simgpu import build

# So that a script which searches the disk for libcuda.so* never finds the simulated one.
PREFIX = "simulated-"
NAMES = (*build.LIBRARIES, *build.PROGRAMS)


def files(at: Installation, out: Path) -> dict[Path, Path]:
    """Builds each in `out` unless it is current, and gives it by the place where it will be used."""
    sources = sorted(path for path in build.SOURCES.iterdir() if path.is_file())
    stamp = out / hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    if not stamp.exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        build.build(out)
        stamp.touch()
    return {at.simulator / (PREFIX + name): out / name for name in NAMES}


def unpack(at: Installation, folder: Path) -> Path:
    """Fills a new folder as `build.build` would."""
    folder.mkdir()
    for name in NAMES:
        shutil.copy(at.simulator / (PREFIX + name), folder / name)
    return folder
