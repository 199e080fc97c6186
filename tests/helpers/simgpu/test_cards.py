"""The simulated GPU behaves like a card in the ways that the other tests rely on."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers.simgpu import MIB, SimulatedGpus

HOLDER = """
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
status = (
    cuda.cuInit(0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(sys.argv[1]) << 20))
)
print(status, flush=True)
sys.stdin.read()
"""
OUT_OF_MEMORY, NO_DEVICE = 2, 100


@pytest.fixture
def gpus(tmp_path):
    return SimulatedGpus(tmp_path, [1024, 2048], context_mib=100, mig=[1])


@pytest.fixture
def hold(gpus):
    """Starts a process that allocates on its first visible GPU; gives it and the driver's answer."""
    started = []

    def start(mib, visible="0"):
        env = {**gpus.env(), "CUDA_VISIBLE_DEVICES": visible}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", HOLDER, str(mib)], env=env, **pipes))
        return started[-1], int(started[-1].stdout.readline())

    yield start
    for process in started:
        process.communicate()


def nvml(gpus, expression, timeout=60):
    program = f"""
import json
from pynvml import *
card = nvmlDeviceGetHandleByIndex
def listed(call): return {{p.pid: p.usedGpuMemory for p in call(card(0))}}
try:
    nvmlInit()
    print(json.dumps({expression}))
except NVMLError as error:
    print(json.dumps(type(error).__name__))
"""
    env = {**os.environ, **gpus.env()}
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=env, timeout=timeout))


def test_processes_share_a_card_and_a_killed_one_gives_its_memory_back(gpus, hold):
    first, status = hold(600)
    assert (status, gpus.processes()) == (0, {first.pid: 700 * MIB})
    assert hold(600)[1] == OUT_OF_MEMORY
    first.kill()
    first.wait()
    assert gpus.used() == 100 * MIB
    assert hold(600)[1] == 0
    assert (gpus.peak(), gpus.peak(1)) == (800 * MIB, 0)


@pytest.mark.parametrize(
    ("visible", "card"), [("1", 1), ("1,0", 1), ("0,7,1", 0), ("{1}", 1), ("{1:.12},{0}", 1)]
)
def test_the_visible_devices_choose_the_card(gpus, hold, visible, card):
    hold(1, visible.format(*gpus.uuids))
    assert (gpus.used(card), gpus.used(1 - card)) == (102 * MIB, 0)


@pytest.mark.parametrize("visible", ["", "-1", "2,0", "GPU-nonsense"])
def test_a_list_that_starts_badly_hides_every_card(hold, visible):
    assert hold(1, visible)[1] == NO_DEVICE


@pytest.mark.root
def test_nvml_describes_each_card(gpus):
    calls = "nvmlDeviceGetMinorNumber(h), nvmlDeviceGetUUID(h), nvmlDeviceGetMemoryInfo(h).total"
    answer = nvml(gpus, f"[({calls}, nvmlDeviceGetMigMode(h)[0]) for h in map(card, range(2))]")
    assert answer == [[0, gpus.uuids[0], 1024 * MIB, 0], [1, gpus.uuids[1], 2048 * MIB, 1]]


def test_nvml_lists_real_and_pretended_processes(gpus, hold):
    process, _ = hold(50)
    lists = ", ".join(
        f"listed(nvmlDeviceGet{kind}RunningProcesses)" for kind in ("Compute", "Graphics", "MPSCompute")
    )
    with gpus.pretend(7, 20, lists=["graphics", "mps"]):
        assert nvml(gpus, f"[{lists}]") == [{str(process.pid): 150 * MIB}, {"7": 20 * MIB}, {"7": 20 * MIB}]
    assert gpus.used() == 150 * MIB


@pytest.mark.parametrize(
    ("fault", "answer"),
    [("init", "NVMLError_DriverNotLoaded"), ("lost", "NVMLError_GpuIsLost"), ("use_unknown", {"7": None})],
)
def test_nvml_fails_as_told(gpus, fault, answer):
    gpus.set_nvml_faults(fault)
    with gpus.pretend(7, 20):
        assert nvml(gpus, "listed(nvmlDeviceGetComputeRunningProcesses)") == answer


def test_nvml_hangs_until_the_fault_is_lifted(gpus):
    gpus.set_nvml_faults("hang")
    with pytest.raises(subprocess.TimeoutExpired):
        nvml(gpus, "nvmlDeviceGetCount()", timeout=1)
    gpus.set_nvml_faults()
    assert nvml(gpus, "nvmlDeviceGetCount()") == 2
