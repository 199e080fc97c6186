"""Compiles the simulated driver and NVML. A C compiler is all it takes: no CUDA toolkit."""

import fcntl
import hashlib
import subprocess
import tempfile
from pathlib import Path

from tests.cache import cache_dir

SOURCES = Path(__file__).parent
FLAGS = ["-O2", "-g", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fvisibility=hidden", f"-I{SOURCES}"]


def cached(name, inputs, make):
    """The folder that `make(folder)` filled, made again whenever `inputs` or the simulator changes."""
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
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


def link(folder, soname, files, *options, cc=("cc",)):
    # Like NVIDIA's, these libraries call their own functions directly, past anything that is preloaded.
    linking = ["-shared", f"-Wl,-Bsymbolic,-soname,{soname}", "-o", soname]
    subprocess.run([*cc, *FLAGS, *linking, *files, *options, "-ldl", "-lpthread"], cwd=folder, check=True)


def symbols(files, *options):
    """The names that `nm` lists with these options."""
    listing = subprocess.check_output(["nm", "--portability", *options, *files], text=True)
    return sorted({line.split()[0] for line in listing.splitlines() if line and not line.endswith(":")})


def _entry_points(names):
    lines = ['#include "driver.h"', *(f"API void {name}(void);" for name in names)]
    lines += ["const struct entry_point entry_points[] = {", *(f'{{"{n}", {n}}},' for n in names), "};"]
    return "\n".join([*lines, f"const size_t entry_point_count = {len(names)};\n"])


def driver_and_nvml(cc=("cc",)):
    """The folder of libcuda.so.1 and libnvidia-ml.so.1. `cc` is the compiler with any flags of its own."""

    def make(folder):
        sources = [SOURCES / "card.c", *SOURCES.glob("driver_*.c")]
        subprocess.run([*cc, *FLAGS, "-c", *sources], cwd=folder, check=True)
        objects = sorted(folder.glob("*.o"))
        defined = symbols(objects, "--defined-only", "--extern-only")
        names = [name for name in defined if name.startswith("cu") and name[2].isupper()]
        (folder / "entry_points.c").write_text(_entry_points(names))
        link(folder, "libcuda.so.1", [*objects, "entry_points.c"], cc=cc)
        link(folder, "libnvidia-ml.so.1", ["card.o", SOURCES / "nvml.c"], cc=cc)

    return cached("driver", list(cc), make)
