"""The machine that the checks run on: its GPU, its programs, and a sandbox with shards of about 4 GiB."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from shardguard.gpus.card import DriverError
from shardguard.gpus.reader import CardReader
from shardguard.sandbox.config import Layout
from tests.guard.toolchain import Toolchain
from tests.helpers import clusters

# tools/gpu-kit-run.sh sets the variables. Under `make test-gpu` one Python has pytest and the frameworks.
KIT = os.environ.get("SHARDGUARD_KIT")
PYTHON = os.environ.get("SHARDGUARD_KIT_PYTHON") or sys.executable  # with the frameworks
PLAIN_PYTHON = sys.executable if KIT else clusters.PYTHON  # which every user can read
SLURM_CONF = {"PluginDir": f"{KIT}/usr/lib/slurm-wlm"} if KIT else {}
TOOLCHAIN = Toolchain(cc=("cc", "-w"))  # a warning of this machine's compiler is no fault of the GPU's
PROGRAMS = Path(__file__).with_name("programs")

MIB = 1 << 20
SHARD_MIB, IDLE_MIB, LEAST_MIB = 4096, 256, 12000
MOST_SHARDS = 64  # the CPUs of a sandbox's node
FIND_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"
ASK_VERSIONS = """
from importlib.metadata import distributions
for name in ("torch", "jax", "tensorflow"):
    for found in distributions(name=name):
        print(name, found.version)
"""
ASK_CUDA = """
import ctypes, os, pynvml, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
if error := cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
    sys.exit(f"CUDA gives error {error} without shardguard")
pynvml.nvmlInit()
listed = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(sys.argv[1]))
if not any(process.pid == os.getpid() and process.usedGpuMemory for process in listed):
    sys.exit("NVML gives no figure for a process by its id, as in some containers, so nothing could judge")
print(hasattr(cuda, "simgpu_export"))
"""


class Unusable(Exception):
    """Why no check may run."""


class Gpu(NamedTuple):
    uuid: str
    memory_mib: int
    name: str
    driver: str = ""
    minor: int = 0
    is_simulated: bool = False

    @property
    def shards(self):
        return min(round(self.memory_mib / SHARD_MIB), MOST_SHARDS)

    def layout(self, shards):
        lines = (f"Name=gpu File=/dev/nvidia{self.minor}", f"Name=shard Count={shards}")
        return Layout(f"gpu:1,shard:{shards}", lines)


def idle_cards():
    """The checks fill cards without asking the site's Slurm, which would crash the jobs on them."""
    try:
        cards = CardReader(60).read().cards
    except DriverError as error:
        raise Unusable(str(error)) from None
    if pids := sorted({pid for card in cards for pid in card.processes or ()}):
        raise Unusable(f"these checks fill the GPUs, which the processes {pids} use; drain the node first")
    return cards


def first_gpu(cards):
    """The first GPU that nvidia-smi lists, and "". Or None, and why it does not suit the checks."""
    if not shutil.which("nvidia-smi"):
        return None, "nvidia-smi is not installed"
    fields = "uuid,memory.total,memory.used,driver_version,name"
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True)
    if listing.returncode or not listing.stdout.strip():
        return None, f"nvidia-smi says {(listing.stdout + listing.stderr).strip()!r}"
    uuid, memory, used, driver, name = listing.stdout.splitlines()[0].split(", ", 4)
    minors = {card.uuid: card.minor or 0 for card in cards}
    if uuid not in minors:
        return None, f"the {name} is in MIG mode"
    if used.isdigit() and int(used) > IDLE_MIB:  # NVML may list no process of another container
        raise Unusable(f"these checks fill the {name}, of which {used} MiB are in use; drain the node first")
    if not memory.isdigit() or int(memory) < LEAST_MIB:
        return None, f"these checks need 12 GB of GPU memory, and the {name} reports {memory} MiB"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid}
    asked = subprocess.run([sys.executable, "-c", ASK_CUDA, uuid], env=env, capture_output=True, text=True)
    if asked.returncode:
        raise Unusable(asked.stderr.strip().rpartition("\n")[2] or f"CUDA ended with {asked.returncode}")
    return Gpu(uuid, int(memory), name, driver, minors[uuid], asked.stdout == "True\n"), ""


def describe(gpu):
    """For the report's title."""
    version = re.search(r'^version = "(.*)"', (clusters.CHECKOUT / "pyproject.toml").read_text(), re.M)[1]
    card = "no suitable GPU"
    if gpu:
        name = "a SIMULATED GPU" if gpu.is_simulated else f"{gpu.name}, driver {gpu.driver},"
        card = f"{name} with {gpu.memory_mib} MiB in {gpu.shards} shards"
    frameworks = subprocess.run([PYTHON, "-c", ASK_VERSIONS], capture_output=True, text=True).stdout
    return "; ".join([f"shardguard {version}", card, f"Linux {platform.release()}", *frameworks.splitlines()])


def wait_for_inventory(cluster):
    clusters.wait_for(lambda: cluster.devices() and cluster.devices()[0].memory, timeout=60)
    return cluster


@functools.cache
def _nvml(uuid):
    """Only in a check's own process, since NVML does not survive a fork."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid)


def held_by_process(gpu):
    """NVML's MiB by process id: the judge. It shares no code with the product's own readings."""
    nvml, card = _nvml(gpu.uuid)
    listed = nvml.nvmlDeviceGetComputeRunningProcesses(card)
    for other in (nvml.nvmlDeviceGetGraphicsRunningProcesses, nvml.nvmlDeviceGetMPSComputeRunningProcesses):
        try:
            listed += other(card)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
            continue
    return {entry.pid: entry.usedGpuMemory / MIB for entry in listed if entry.usedGpuMemory}


def need(*modules):
    """Skips the check unless the frameworks' Python has them."""
    if missing := [name for name in modules if subprocess.call([PYTHON, "-c", FIND_MODULE, name])]:
        pytest.skip(f"it needs {' and '.join(missing)}")


def nvcc(source, program, *options):
    if not (compiler := shutil.which("nvcc")):
        pytest.skip("it needs nvcc")
    libraries = Path(compiler).resolve().parents[1] / "lib64"
    options = ["-O2", "-arch=native", f"-Xlinker=-rpath={libraries}", *options]
    built = subprocess.run([compiler, *options, source, "-o", program], capture_output=True, text=True)
    if built.returncode:
        pytest.skip(f"nvcc cannot build {source.name}: {built.stderr.strip()[:200]}")
    program.chmod(0o755)
    return program
