"""What the tests run in containers.

An image here is a few links into /usr, which is bound from the host, with the frameworks and the simulated
GPUs. Nothing else of the host's is in it unless a recipe brings it.
"""

import json
from pathlib import Path

from tests.helpers.cache import cache_dir
from tests.jobs.frameworks import cases, environments

BUDGET = 4096  # MiB: one of 4 shards
CONTEXT = 512
PROBE = Path(cases.__file__).with_name("probe.py")
LINKS = ("bin", "sbin", "lib", "lib64")

# A CUDA program that no framework's cap holds. It prints its MiB, and keeps them while a command runs.
RAW = """
import ctypes, subprocess, sys
cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0))
assert not cuda.cuCtxSetCurrent(handle)
held = 0
while held < int(sys.argv[1]) and not cuda.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(256 << 20)):
    held += 256
print(held, flush=True)
sys.exit(sys.argv[2:] and subprocess.call(sys.argv[2:]) or 0)
"""
# What a program sees, and the layers that it has.
REPORT = """
import json, os, sys
has = {"hook": "Tripwire" in str(sys.meta_path), "library": "libshardguard" in open("/proc/self/maps").read()}
print(json.dumps({**os.environ, "sys.path": sys.path, "has": [name for name in has if has[name]]}))
"""


def needed_folders(gpus):
    return ["/usr", str(cache_dir("frameworks")), str(gpus.folder)]


def python(gpus, program="/usr/bin/python3"):
    return ["/usr/bin/env", f"LD_LIBRARY_PATH={gpus.folder}", program]


def torch(gpus, name=environments.OLD_TORCH):
    """A greedy PyTorch. Only the hook holds the old one, and the variable alone holds the new one."""
    return [*python(gpus, environments.python(name)), "-c", PROBE.read_text(), "torch"]


def raw(gpus, most):
    return [*python(gpus), "-c", RAW, str(most)]


def report(gpus):
    return [*python(gpus), "-c", REPORT]


def held(run):
    (result,) = cases.results(run)
    return sum(result["held"])


def reports(run):
    assert run.returncode == 0, run.stderr
    return [json.loads(line) for line in run.stdout.splitlines()]
