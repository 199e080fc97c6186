"""The library as a file, and in programs that know nothing of it."""

import graphlib
import re
import subprocess
import sys

import pytest

from tests.guard.job import ROOM
from tests.guard.toolchain import GUARD, NATIVE, Toolchain
from tests.helpers.simgpu.build import symbols

HARDENED = ["-D_FORTIFY_SOURCE=2", "-fstack-protector-strong", "-fcf-protection", "-flto=auto", "-O3"]
FEDORAS = [
    "CFLAGS=-O2 -fexceptions -Wp,-U_FORTIFY_SOURCE,-D_FORTIFY_SOURCE=3",
    "LDFLAGS=-Wl,-z,pack-relative-relocs",
]


def needs(library):
    """The libraries that it needs, and the oldest glibc that will do, from 2.17 on."""
    listing = subprocess.check_output(["readelf", "--dynamic", "--version-info", library], text=True)
    versions = [tuple(map(int, v.split("."))) for v in re.findall(r"GLIBC_([\d.]+)", listing)]
    assert "GLIBC_PRIVATE" not in listing and "GLIBC_ABI" not in listing
    return re.findall(r"\(NEEDED\).*\[(.*)\]", listing), max((2, 17), *versions)


@pytest.mark.parametrize("flags", [[], HARDENED], ids=["plain", "a packager's flags"])
def test_it_needs_nothing_but_the_libc_of_glibc_2_17(flags):
    """https://github.com/Project-HAMi/HAMi-core/issues/174: the library needs a private symbol of glibc."""
    if subprocess.run(["cc", *flags, "-E", "-"], input=b"", capture_output=True).returncode:
        flags = [flag for flag in flags if flag != "-fcf-protection"]  # x86 only
    library = Toolchain(cc=("cc", *flags)).library()
    assert needs(library) == (["libc.so.6"], (2, 17))
    assert not [name for name in symbols([library], "--dynamic", "--undefined-only") if "_chk" in name]


def test_so_it_does_with_fedoras_flags(tmp_path):
    subprocess.run(["make", "-s", "-C", GUARD, f"OUT={tmp_path}", *FEDORAS], check=True)
    assert needs(tmp_path / "libshardguard.so") == (["libc.so.6"], (2, 17))
    assert not [name for name in symbols([tmp_path / "libshardguard.so"], "-Du") if "_chk" in name]


def test_flags_that_make_it_need_a_newer_glibc_all_the_same_stop_the_build(tmp_path):
    make = ["make", "-s", "-C", GUARD, f"OUT={tmp_path}", "CFLAGS=-O0", "LDFLAGS=-Wl,-u,close_range"]
    result = subprocess.run(make, capture_output=True, text=True)
    assert "GLIBC_2.34" in result.stdout and "older container" in result.stderr
    assert result.returncode and not list(tmp_path.iterdir())


def test_it_exports_no_function_of_nvidias():
    exported = set(symbols([NATIVE.library()], "--dynamic", "--defined-only"))
    libcs = {"ioctl", "dlopen", "dlsym", "dl_iterate_phdr", "__asan_default_options"}
    libcs |= {"getenv", "_exit", "system", "popen", "posix_spawn", "posix_spawnp", "fexecve"}
    libcs |= {f"exec{ending}" for ending in "l le lp v ve veat vp vpe".split()}
    assert exported == libcs | {f"shardguard_{name}" for name in "adopt card flag need refusal slice".split()}


@pytest.mark.parametrize("probed", ["cuMemGetInfo_v2", "cuMemAllocManaged"])
def test_a_program_that_looks_for_cuda_by_a_weak_reference_finds_what_is_there(job, probed):
    program = NATIVE.compile("weak", ["weak.c"], f"-DPROBED={probed}")
    assert subprocess.check_output([program], env=job.env()) == b"CPU\n"
    with_cuda = job.env(LD_PRELOAD=f"{NATIVE.library()}:libcuda.so.1")
    assert subprocess.check_output([program], env=with_cuda) == b"GPU\n"


def test_its_files_use_each_other_one_way(tmp_path):
    subprocess.run(["cc", "-c", "-D_GNU_SOURCE", *GUARD.glob("*.c")], cwd=tmp_path, check=True)
    objects = list(tmp_path.glob("*.o"))
    homes = {name: path for path in objects for name in symbols([path], "--defined-only", "--extern-only")}
    uses = {path: {homes[name] for name in symbols([path], "-u") if name in homes} for path in objects}
    order = [path.stem for path in graphlib.TopologicalSorter(uses).static_order()]
    assert order.index("ledger") < order.index("budget") < order.index("memory") < order.index("ioctl")


@pytest.mark.parametrize("flags", [[], ["-DOWN_ASAN_OPTIONS"]], ids=["plain", "with its own default options"])
def test_a_program_built_with_addresssanitizer_runs_and_is_held(job, flags):
    job.toolchain = Toolchain(cc=("cc", "-fsanitize=address"), guard_cc=("cc",), probe_flags=tuple(flags))
    assert job.start().fill() == ROOM


LIST_OBJECTS = """
import ctypes
names = []
visitor = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_char_p))
print(ctypes.CDLL(None).dl_iterate_phdr(visitor(lambda info: names.append(info[1]) or 0), None), names)
"""


def test_a_walk_over_the_loaded_objects_lists_them_all(job):
    listing = subprocess.check_output([sys.executable, "-c", LIST_OBJECTS], env=job.env(), text=True)
    assert re.match(r"0 \[b'', .*libshardguard.so.*libc.so.6", listing)


WORKERS = """
import ctypes, multiprocessing
cuda = ctypes.CDLL("libcuda.so.1")
cuda.cuMemAlloc_v2.argtypes = ctypes.c_void_p, ctypes.c_size_t

def work(started, filled, results):
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    cuda.cuCtxSetCurrent(context)
    started.wait()
    results.put(sum(64 for _ in range(32) if not cuda.cuMemAlloc_v2(ctypes.byref(address), 64 << 20)))
    filled.wait()

forking = multiprocessing.get_context("fork")
shared = forking.Barrier(4, timeout=60), forking.Barrier(4, timeout=60), forking.Queue()
for _ in range(4):
    forking.Process(target=work, args=shared).start()
print(sum(shared[2].get(timeout=60) for _ in range(4)))
"""


def test_workers_of_a_python_server_that_loaded_the_driver_by_ctypes_share_the_budget(job):
    """https://github.com/Project-HAMi/HAMi/issues/55: pre-forked workers die waiting for the lock."""
    result = subprocess.run([sys.executable, "-c", WORKERS], env=job.env(), capture_output=True, text=True)
    assert result.stdout == f"{1024 - 4 * 128}\n", result.stderr


def test_with_the_library_missing_a_program_runs_unheld_and_nvml_shows_it(job, gpus, tmp_path):
    """https://github.com/Project-HAMi/HAMi/issues/1346: the library is not in the container."""
    process = job.start(LD_PRELOAD=tmp_path / "absent.so")
    process.allocate(2048)
    assert gpus.processes() == {process.process.pid: (2048 + 128) << 20}
    assert "cannot be preloaded" in job.forget(process)[0]
