"""Compiles the simulated driver, NVML and their two programs. It takes a C compiler, and no CUDA toolkit."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
FLAGS = (
    "-O2",
    "-g",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    f"-I{SOURCES}",
)
COMMON = (SOURCES / "card.c", *sorted(SOURCES.glob("kernel*.c")))  # each library has its own copy
LIBRARIES = ("libcuda.so.1", "libnvidia-ml.so.1")
PROGRAMS = {"nvidia-smi": "nvidia_smi.c", "take-gpu-memory": "take_gpu_memory.c"}
LOOPBACK = "sandbox_loopback.so"


class BuildError(Exception):
    """The compiler is missing, or has failed."""


def _run(folder: Path, *command: str | Path) -> str:
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the simulator needs a C compiler and binutils: {error}") from error
    if result.returncode:
        raise BuildError(f"{command[0]} cannot build the simulator:\n{result.stderr.strip()}")
    return result.stdout


def _compile(folder: Path, cc: Sequence[str], *arguments: str | Path) -> None:
    _run(folder, *cc, *FLAGS, *arguments, "-ldl", "-lpthread")


def link(folder: Path, soname: str, *arguments: str | Path, cc: Sequence[str] = ("cc",)) -> None:
    """Like NVIDIA's, such a library calls its own functions directly, past anything that is preloaded."""
    _compile(folder, cc, "-shared", f"-Wl,-Bsymbolic,-z,nodelete,-soname,{soname}", "-o", soname, *arguments)


def loopback(folder: Path) -> None:
    """Writes LOOPBACK into a folder. Every sandbox needs it, with or without simulated GPUs."""
    flags = ("-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-D_GNU_SOURCE")
    _run(folder, "cc", *flags, "-o", LOOPBACK, SOURCES / "sandbox_loopback.c")


def _entry_points(folder: Path, objects: Sequence[Path]) -> str:
    """The C source of the table that cuGetProcAddress searches."""
    listing = _run(folder, "nm", "--portability", "--defined-only", "--extern-only", *objects)
    names = sorted(re.findall(r"^cu[A-Z]\w+(?= )", listing, re.M))
    lines = ['#include "driver.h"', *(f"API void {name}(void);" for name in names)]
    lines += ["const struct entry_point entry_points[] = {", *(f'{{"{n}", {n}}},' for n in names), "};"]
    return "\n".join([*lines, f"const size_t entry_point_count = {len(names)};\n"])


def build(folder: Path, cc: Sequence[str] = ("cc",)) -> None:
    """Writes LIBRARIES and PROGRAMS into a folder. `cc` is the compiler, with any flags of its own."""
    folder = folder.absolute()
    _run(folder, *cc, *FLAGS, "-c", *COMMON, *SOURCES.glob("driver_*.c"))
    common = [folder / f"{source.stem}.o" for source in COMMON]
    objects = [*common, *sorted(folder.glob("driver_*.o"))]
    table = folder / "entry_points.c"
    table.write_text(_entry_points(folder, objects))
    link(folder, "libcuda.so.1", *objects, table, cc=cc)
    link(folder, "libnvidia-ml.so.1", *common, *sorted(SOURCES.glob("nvml*.c")), cc=cc)
    for path in (*objects, table):
        path.unlink()
    for program, source in PROGRAMS.items():
        _compile(folder, cc, SOURCES / source, "-o", program)
