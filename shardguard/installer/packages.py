"""The Python packages that an installation needs, for the Python that it embeds."""

from __future__ import annotations

import hashlib
import shutil
from pathlib import Path

from .toolchain import Interpreter, run

# Where an installation has its packages, if this code is part of one.
BESIDE = Path(__file__).resolve().parents[2]


def fetch(python: Interpreter, pins: Path, work: Path) -> Path:
    """A folder with the packages that `pins` names, kept in `work` for the next build.

    An installation that rebuilds itself for the same Python reuses its own, and needs no network.
    """
    stamp = "fetched-" + hashlib.sha256(repr((python, pins.read_text())).encode()).hexdigest()[:12]
    folder, draft = work / stamp, work / "fetching"
    if folder.exists():
        return folder
    shutil.rmtree(draft, ignore_errors=True)
    if (BESIDE / stamp).exists():
        shutil.copytree(BESIDE, draft, ignore=shutil.ignore_patterns("*shardguard*"))
        return draft.rename(folder)
    program = python.program
    if not python.has("pip"):
        run([program, "-I", "-m", "venv", "--clear", work / "pip"], "install python3-venv or python3-pip")
        program = f"{work}/pip/bin/python"
    failure = "pip cannot fetch the Python packages; to use the system's, choose the packages `system`"
    # To build an sdist, pip would fetch and run tools that no hash covers.
    pinned = ["--require-hashes", "--only-binary=:all:", f"--requirement={pins}"]
    run([program, "-I", "-m", "pip", "install", "--quiet", "--target", draft, *pinned], failure)
    shutil.rmtree(draft / "bin", ignore_errors=True)
    (draft / stamp).touch()
    return draft.rename(folder)
