"""Puts the simulated runtime, and empty stand-ins for NVIDIA's other libraries, into a virtual environment.

A stand-in has the name, the symbols and the symbol versions that the environment's own libraries ask for.
Each of its functions answers "not supported"; with SIMGPU_TRACE=1 it prints its name too. cuBLAS's
succeed instead, and like kernels do nothing. The libraries in `_STARTS` take memory with their first handle.
"""

import re
import shutil
import subprocess
from collections import defaultdict

from tests.helpers.simgpu import build

INPUTS = [build.SOURCES / name for name in ("runtime.c", "blas.c", "handles.c", "preload.py", "stand_ins.py")]
FOLDER = "simulated_cuda"
_NVIDIA = re.compile(r"lib(cu(?!da\.)|nv(?!idia)|nccl)")
# Where a symbol has no version to name its library. Driver calls that are not simulated go with the runtime.
_HOMES = [
    (r"cu[A-Z](?!ile)", "libcudart"),
    (r"cublas(?!Lt)", "libcublas"),
    (r"cuFile", "libcufile"),
    (r"cusparseLt", "libcusparseLt"),
    (r"cutensor", "libcutensor"),
    (r"nccl", "libnccl"),
    (r"nvtx", "libnvToolsExt"),
]
# For handles.c. On an H200 a context of 518 MiB grew to 620 with cuBLAS, to 718 with cuDNN, and to 822 with
# cuSOLVER and cuFFT, which were measured together.
_STARTS = {
    "libcublas": "CREATE=cublasCreate_v2 HANDLE=intptr_t MIB=102 FAILURE=3",
    "libcudnn": "CREATE=cudnnCreate HANDLE=intptr_t MIB=98 FAILURE=4000",
    "libcusolver": "CREATE=cusolverDnCreate HANDLE=intptr_t MIB=52 FAILURE=2",
    "libcufft": "CREATE=cufftCreate HANDLE=int MIB=52 FAILURE=2",
}
_REFUSAL = """
#include <stdio.h>
#include <stdlib.h>
__attribute__((unused)) static int refuse(const char *name)
{
	if (getenv("SIMGPU_TRACE"))
		fprintf(stderr, "not simulated: %s\\n", name);
	return ANSWER;
}
#define REFUSES(name) __attribute__((weak, visibility("default"))) int name(void) { return refuse(#name); }
"""


def _is_theirs(path):
    return re.search(r"\.so(\.\d+)*$", path.name) and path.parent.name != FOLDER


def _wanted(folders):
    """{soname: {symbol: its version or None}} for the NVIDIA libraries that are linked but not there."""
    libraries = [path for folder in folders for path in folder.rglob("*.so*") if _is_theirs(path)]
    present = {path.name for path in libraries}
    simulated = set(build.symbols([build.driver_and_nvml() / "libcuda.so.1"], "--dynamic", "--defined-only"))
    wanted, by_home = defaultdict(dict), defaultdict(dict)
    for path in libraries:
        headers = subprocess.run(["objdump", "-p", path], capture_output=True, text=True).stdout
        needed = [n for n in re.findall(r"NEEDED +(\S+)", headers) if _NVIDIA.match(n) and n not in present]
        if not needed:
            continue
        owners = {
            version: soname
            for soname, lines in re.findall(r"required from (\S+):\n((?: +0x.*\n)+)", headers)
            for version in re.findall(r"(\S+)\n", lines)
        }
        for soname in needed:
            wanted.setdefault(soname, {})
        for entry in build.symbols([path], "--dynamic", "--undefined-only", "--with-symbol-versions"):
            symbol, _, version = entry.partition("@")
            if owners.get(version) in needed:
                wanted[owners[version]][symbol] = version
            elif not version and not (symbol in simulated and "libcuda.so.1" in headers):
                home = next((home for pattern, home in _HOMES if re.match(pattern, symbol)), None)
                by_home[home][symbol] = None
    for soname, symbols in wanted.items():
        wanted[soname] = {**by_home[soname.partition(".")[0]], **symbols}
    return wanted


def _build(folder, soname, symbols):
    source = folder / f"{soname}.c"
    source.write_text(_REFUSAL + "".join(f"REFUSES({symbol})\n" for symbol in symbols))
    by_version = defaultdict(str, {soname: ""})
    for symbol, version in symbols.items():
        if version:
            by_version[version] += f"{symbol}; "
    script = folder / f"{soname}.map"
    script.write_text("".join(f"{version} {{ {names}}};\n" for version, names in by_version.items()))
    options = ["-O0", "-g0", f"-Wl,--version-script={script}"]
    is_blas = soname.startswith("libcublas")
    options += [build.SOURCES / "blas.c", "-DANSWER=0"] if is_blas else ["-DANSWER=801"]
    if start := _STARTS.get(soname.partition(".")[0]):
        options += [build.SOURCES / "handles.c", *(f"-D{word}" for word in start.split())]
    if soname.startswith("libcudart."):
        options += [build.SOURCES / "runtime.c", f"-DCUDART_MAJOR={soname.split('.')[-1]}"]
    build.link(folder, soname, [source], *options)


def build_for(users, folder, opened=()):
    """Makes `folder`, with the libraries that those in the folders `users` lack."""
    shutil.rmtree(folder, ignore_errors=True)
    wanted = _wanted(users)
    folder.mkdir()
    for soname in {*wanted, *opened}:
        _build(folder, soname, wanted[soname])
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)


def install(site_packages, opened=(), inherited=()):
    """`opened` names the libraries that the framework finds by dlopen, which no file lists.

    `inherited` are the other site-packages folders on the environment's path.
    """
    folder = site_packages / FOLDER
    build_for([site_packages, *inherited], folder, opened)
    shutil.copy(build.SOURCES / "preload.py", folder / "__init__.py")
    (site_packages / "simulated_cuda.pth").write_text("import simulated_cuda\n")
    for path in (folder / "__init__.py", site_packages / "simulated_cuda.pth"):
        path.chmod(0o755)
