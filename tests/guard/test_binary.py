"""The library as a file, and in programs that know nothing of it."""

import re
import subprocess
import sys

import pytest

from tests.guard.job import ROOM
from tests.guard.toolchain import HOOKS, NATIVE, Toolchain
from tests.simgpu.build import symbols

HARDENED = ["-D_FORTIFY_SOURCE=2", "-fstack-protector-strong", "-fcf-protection", "-flto=auto", "-O3"]


def needs(library):
    """The libraries that it needs, and the oldest glibc that will do, from 2.17 on."""
    listing = subprocess.check_output(["readelf", "--dynamic", "--version-info", library], text=True)
    versions = [tuple(map(int, v.split("."))) for v in re.findall(r"GLIBC_([\d.]+)", listing)]
    assert "GLIBC_PRIVATE" not in listing
    return re.findall(r"\(NEEDED\).*\[(.*)\]", listing), max((2, 17), *versions)


@pytest.mark.parametrize("flags", [[], HARDENED], ids=["plain", "a packager's flags"])
def test_it_needs_nothing_but_the_libc_of_glibc_2_17(flags):
    """https://github.com/Project-HAMi/HAMi-core/issues/174: the library needs a private symbol of glibc."""
    if subprocess.run(["cc", *flags, "-E", "-"], input=b"", capture_output=True).returncode:
        flags = [flag for flag in flags if flag != "-fcf-protection"]  # x86 only
    library = Toolchain(cc=("cc", *flags)).library()
    assert needs(library) == (["libc.so.6"], (2, 17))
    assert not [name for name in symbols([library], "--dynamic", "--undefined-only") if "_chk" in name]


def test_it_exports_the_hooks_and_dlsym():
    exported = set(symbols([NATIVE.library()], "--dynamic", "--defined-only"))
    others = {"dlsym", "__asan_default_options", "dl_iterate_phdr", "shardguard_view"}
    others |= {"shardguard_flag", "shardguard_refusal", "shardguard_survey"}
    others |= {"nvmlDeviceGetMemoryInfo", "nvmlDeviceGetMemoryInfo_v2"}
    assert exported == {hook.symbol for hook in HOOKS} - {"cuInit"} | others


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
    assert gpus.processes() == {process.process.pid: 2048 << 20}
    assert "cannot be preloaded" in job.forget(process)[0]
