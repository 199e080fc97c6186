"""NVIDIA's driver, runtimes and headers, and an old glibc, from conda-forge. None is part of the project."""

import fcntl
import shutil
import subprocess

from tests.helpers.cache import cache_dir

RUNTIMES = {"12": "12.9.79", "13": "13.2.75"}
DRIVERS = {"575": "575.57.08", "595": "595.45.04"}


def _prefix(name, *packages):
    prefix = cache_dir("guard-toolchains") / name
    with open(prefix.with_name(name + ".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            assert shutil.which("micromamba"), "these tests need micromamba"
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "-qy", "--no-deps", "-p", prefix, "-c", "conda-forge"]
            subprocess.run([*create, *packages], check=True)
            (prefix / "complete").touch()
    return prefix


def driver(release):
    """The folder of a real libcuda.so.1. It loads without a GPU, and answers lookups."""
    return _prefix(f"driver-{DRIVERS[release]}", f"cuda-compat-impl={DRIVERS[release]}") / "cuda-compat"


def toolkit(major):
    """The folder of lib/, with the runtime both shared and static, and of include/."""
    packages = [f"cuda-cudart{part}_linux-64={RUNTIMES[major]}" for part in ("", "-dev", "-static")]
    return _prefix(f"cuda-{RUNTIMES[major]}", *packages) / "targets/x86_64-linux"


def ptxas():
    """NVIDIA's compiler of PTX, of a release that still knows old cards."""
    return _prefix("ptxas-12.9.86", "cuda-nvcc-tools=12.9.86") / "bin/ptxas"


def glibc_2_17():
    prefix = _prefix("glibc-2.17", "sysroot_linux-64=2.17", "kernel-headers_linux-64=3.10")
    return prefix / "x86_64-conda-linux-gnu/sysroot"
