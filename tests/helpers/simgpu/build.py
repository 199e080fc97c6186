"""Keeps the simulator, and what the tests compile against it, in the tests' cache."""

import fcntl
import hashlib
import subprocess
import tempfile
from pathlib import Path

from simulator import build as simulator
from tests.helpers.cache import cache_dir

SOURCES = Path(__file__).parent


def cached(name, inputs, make):
    """The folder that `make(folder)` filled, made again whenever `inputs` or the simulator changes."""
    sources = [
        path.read_bytes() for path in (*sorted(simulator.SOURCES.glob("*.[ch]")), Path(simulator.__file__))
    ]
    digest = hashlib.sha256(repr((inputs, sources, Path(__file__).read_bytes())).encode()).hexdigest()
    folder = cache_dir("simgpu") / f"{name}-{digest[:16]}"
    with open(folder.with_name(f"{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch, "draft")
                draft.mkdir()
                make(draft)
                for path in (draft, *draft.iterdir()):
                    path.chmod(0o755)
                draft.rename(folder)
    return folder


def link(folder, soname, files, *options):
    simulator.link(folder, soname, *files, *options, cc=("cc", "-Werror"))


def symbols(files, *options):
    """The names that `nm` lists with these options."""
    listing = subprocess.check_output(["nm", "--portability", *options, *files], text=True)
    return sorted({line.split()[0] for line in listing.splitlines() if line and not line.endswith(":")})


def driver_and_nvml(cc=("cc",)):
    """The folder of the simulator's libraries and programs. `cc` is the compiler, with any flags."""
    return cached("driver", list(cc), lambda folder: simulator.build(folder, [*cc, "-Werror"]))
