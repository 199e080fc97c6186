"""`compute=share` through real srun: the time slices that reach the simulated kernel driver.

The simulator schedules nothing, so fairness is for tests/hardware/test_compute.py.
"""

import json
import os
import signal
import subprocess

import pytest

from shardguard.sandbox.config import Layout
from tests.helpers.clusters import PYTHON, wait_for
from tests.helpers.simgpu import SimulatedGpus

USUAL = 2048  # libcuda's own
# It makes a context on each GPU, prints its id, and then only waits for the GPU. With "fork" so does a child.
# With "loader" it forks afterwards, as a data loader does.
BUSY = """
import ctypes, os, select, sys
if sys.argv[1:] == ["fork"]:
    os.fork()
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for device in range(count.value):
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device) == 0
if sys.argv[1:] == ["loader"] and not os.fork():
    sys.stdout.close()
else:
    os.write(1, b"%d\\n" % os.getpid())
while not select.select([0], [], [], 0.05)[0]:
    assert cuda.cuStreamSynchronize(None) == 0
"""


@pytest.fixture(scope="module")
def shared(start_module_cluster, public_module_path):
    """n1 has two GPUs of 4 shards, and the other nodes one GPU of 2, 35 and 81,920."""
    gpus = SimulatedGpus(public_module_path, [81920] * 2, context_mib=1, channel_mib=1)
    layouts = [Layout.of([("a100", 4)] * 2), *(Layout.of([("a100", count)]) for count in (2, 35, 81920))]
    return start_module_cluster(gpus=gpus, layouts=layouts)


@pytest.fixture
def cluster(shared):
    shared.configure("compute=share")
    yield shared
    shared.run("scancel", "--partition=gpu", user="root")
    shared.wait_until_empty()
    assert shared.drained() == []


@pytest.fixture
def start(cluster):
    """Starts a step of BUSY, and gives its srun with the `pids` of its processes."""
    steps = []

    def start(*flags, processes=1, mode=""):
        step = cluster.popen("srun", "-u", *flags, PYTHON, "-c", BUSY, mode, stdin=subprocess.PIPE)
        steps.append(step)
        step.pids = [int(step.stdout.readline() or step.stderr.read()) for _ in range(processes)]
        return step

    yield start
    for step in steps:
        if step.returncode is None:
            step.communicate(timeout=60)


def settles(cluster, expected, gpu=0):
    """Until the card's contexts are these: a slice for each process id."""
    wait_for(lambda: cluster.gpus.slices(gpu) == {pid: [length] for pid, length in expected.items()})


@pytest.mark.parametrize(
    ("node", "shards", "length", "weight"),
    [
        ("n2", 1, 4096, "0.5"),
        ("n1", 3, 6144, "0.75"),
        ("n3", 1, 512, "0.0625"),
        ("n3", 34, 7957, "0.9713"),
        ("n4", 12, 512, "0.0625"),
        ("n4", 10240, 1024, "0.125"),
        ("n4", 81919, 8191, "0.9999"),
    ],
)
def test_a_context_gets_its_jobs_share_of_the_round(cluster, start, node, shards, length, weight):
    [pid] = start("-w", node, f"--gres=shard:{shards}").pids
    assert cluster.gpus.slices() == {pid: [length]}
    assert [line for line in cluster.logged(node) if " shards=" in line][-1].endswith(f" weight={weight}")


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ("", "--gres=shard:3"),
        ("compute=share", "--gres=shard:3 --shardguard=off"),
        ("compute=share", "--gres=shard:3 --shardguard=layers=env"),
        ("compute=share", "--gres=shard:4"),
        ("compute=share", "--gres=gpu:1"),
        ("compute=share mode=report", "--gres=shard:3"),
        (f"compute=share exempt_users=nobody,{os.getuid()}", "--gres=shard:3"),
    ],
)
def test_without_the_setting_or_the_library_a_job_keeps_the_drivers_slice(cluster, start, settings, flag):
    cluster.configure(settings)
    [pid] = start("-w", "n1", *flag.split()).pids
    assert cluster.gpus.slices() == {pid: [USUAL]}


def test_the_division_follows_a_jobs_processes_across_steps_and_leaves_a_neighbour_alone(cluster, start):
    job = cluster.hold("-w", "n3", "--gres=shard:21")
    whole, step = 8192 * 21 // 35, (f"--jobid={job}", "--overlap", "--gres=shard:7")
    neighbour = dict.fromkeys(start("-w", "n3", "--gres=shard:14").pids, 8192 * 14 // 35)
    [first] = start(*step, mode="loader").pids  # its child has no context of its own
    settles(cluster, {**neighbour, first: whole})

    forked, leaver = start(*step, processes=2, mode="fork"), start(*step)
    settles(cluster, {**neighbour, **dict.fromkeys([first, *forked.pids, *leaver.pids], whole // 4)})
    leaver.communicate(timeout=60)
    settles(cluster, {**neighbour, **dict.fromkeys([first, *forked.pids], whole // 3)})
    [parent] = [pid for pid in forked.pids if cluster.running(f"PPid:\t{pid}\n", "status")]
    [child] = set(forked.pids) - {parent}
    os.kill(child, signal.SIGKILL)
    settles(cluster, {**neighbour, **dict.fromkeys([first, parent], whole // 2)})


def test_many_tasks_stop_at_the_floor(cluster, start):
    step = start("-w", "n1", "--gres=shard:1", "-n5", "--overcommit", processes=5)
    settles(cluster, dict.fromkeys(step.pids, 512))


def test_explain_gives_the_jobs_weight_in_any_of_its_steps(cluster):
    explain = f"{cluster.installation.command} explain"
    output = cluster.sbatch(f"{explain}\nsrun --gres=shard:1 {explain} --json", "-w", "n1", "--gres=shard:3")
    words, brace, rest = output.partition("{")
    assert "compute weight 0.75 while the GPU is busy" in " ".join(words.split())
    assert [gpu["compute_weight"] for gpu in json.loads(brace + rest)["gpus"]] == [0.75]

    cluster.configure("")
    control = cluster.run("srun", "-w", "n1", "--gres=shard:3", *explain.split(), "--json").stdout
    assert [gpu["compute_weight"] for gpu in json.loads(control)["gpus"]] == [None]


@pytest.mark.parametrize("settings", ["compute=share", ""])
def test_a_job_with_a_weight_gets_advice_as_one_without_does(cluster, settings):
    cluster.configure(settings)
    result = cluster.run("srun", "-w", "n1", "--gres=shard:3", "--input=none", PYTHON, "-c", BUSY)
    assert "1 shard would do" in result.stderr
