"""libslurm, outside Slurm's own programs.

It exits the process on a bad configuration and blocks on a frozen controller, so call these in a helper.
"""

from __future__ import annotations

import contextlib
import ctypes
import ctypes.util
import importlib.util
import json
import os
import shutil
from pathlib import Path

from ..errors import SetupError, SlurmError
from ..installation import Installation
from .api import Api

REBUILD = "run `shardguard build`, or install the package for this Slurm"


def built_for(installation: Installation) -> dict[str, str]:
    """The Slurm and the Python of an installation."""
    try:
        facts = json.loads(installation.manifest.read_bytes())
        keys = ("slurm", "libslurm", "slurm_prefix", "python", "libpython", "stdlib")
        return {key: str(facts[key]) for key in keys}
    except OSError as error:
        raise SetupError(f"cannot read {installation.manifest}: {error.strerror}; {REBUILD}") from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{installation.manifest} is damaged; {REBUILD}") from None


def _start(library: str) -> None:
    try:
        ctypes.CDLL(library, os.RTLD_GLOBAL).slurm_init(None)  # Slurm's plugins and ours need its symbols
    except OSError as error:
        raise SetupError(f"cannot load Slurm's library: {error}; {REBUILD}") from None


def connect(installation: Installation, node: str) -> Api:
    _start(built_for(installation)["libslurm"])
    spec = importlib.util.spec_from_file_location("_shardguard_slurm", installation.bindings)
    assert spec and spec.loader
    try:
        bindings = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(bindings)
    except ImportError as error:
        raise SetupError(f"cannot load the bindings to Slurm: {error}; {REBUILD}") from None
    return Api(bindings, node)


def configuration() -> tuple[str, dict[str, bytes]]:
    """Where Slurm's own commands find slurm.conf; or "" and the files that they fetch (configless)."""
    srun = shutil.which("srun")
    prefix = Path(srun).resolve().parent.parent if srun else Path("/usr")
    beside = [*prefix.glob("lib*/libslurm.so.*"), *prefix.glob("lib/*-linux-*/libslurm.so.*")]
    library = str(max(beside)) if beside else ctypes.util.find_library("slurm")
    if not library:
        raise SlurmError("Slurm's library is not installed")
    _start(library)
    fetched = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{fd}")
            if target.startswith("/memfd:"):
                fetched[target[7:].removesuffix(" (deleted)")] = Path(f"/proc/self/fd/{fd}").read_bytes()
    getenv = ctypes.CDLL(None).getenv  # libslurm leaves its choice there, behind os.environ's back
    getenv.restype = ctypes.c_char_p
    return os.fsdecode(getenv(b"SLURM_CONF") or b""), fetched
