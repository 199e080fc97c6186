"""The whole product on a real GPU: a sandbox's srun, the inventory from real NVML, and real PyTorch."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest

from shardguard.sandbox.config import Layout
from tests.helpers.clusters import wait_for

pytestmark = [
    pytest.mark.skipif(not shutil.which("srun"), reason="Slurm is not installed"),
    pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed"),
]
MIB = 1 << 20

# For each line of input, takes up to that many blocks of 256 MiB, and says how many MiB it holds.
TAKER = """
import sys, torch
held = [torch.ones(1, device="cuda")]
print(torch.cuda.mem_get_info()[1], flush=True)
for line in sys.stdin:
    try:
        for _ in range(int(line)):
            held.append(torch.ones(256 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    print(256 * (len(held) - 1), flush=True)
"""


@pytest.fixture(scope="module")
def cluster(real_gpu, start_module_cluster):
    listing = subprocess.run(["nvidia-smi", "-q", "-i", real_gpu.uuid], capture_output=True, text=True).stdout
    minor = int(next(line for line in listing.splitlines() if "Minor Number" in line).split()[-1])
    layout = Layout("gpu:1,shard:4", (f"Name=gpu File=/dev/nvidia{minor}", "Name=shard Count=4"))
    cluster = start_module_cluster(layouts=[layout])
    wait_for(lambda: cluster.devices() and cluster.devices()[0].memory, timeout=120)
    return cluster


class Taker:
    def __init__(self, cluster, *arguments):
        command = ["srun", *arguments, sys.executable, "-W", "ignore", "-c", TAKER]
        self._step = cluster.popen(*command, stdin=subprocess.PIPE, stderr=None)
        self.total = int(self._step.stdout.readline())

    def take(self, blocks):
        print(blocks, file=self._step.stdin, flush=True)
        return int(self._step.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._step.communicate(timeout=60)


def test_the_inventory_has_the_memory_that_cuda_sees(cluster, real_gpu):
    [device] = cluster.devices()
    with Taker(cluster, "--gres=shard:1") as job:
        print(
            f"nvidia-smi {real_gpu.memory_mib} MiB, inventory {device.memory / MIB}, CUDA {job.total / MIB}"
        )
        assert device.uuid == real_gpu.uuid
        assert abs(device.memory - job.total) < 16 * MIB


@pytest.mark.parametrize("layers", [None, "env,python", "env,python,driver"])
def test_a_greedy_job_leaves_its_neighbour_its_share_only_with_the_plugin(cluster, layers):
    cluster.configure(layers and f"layers={layers}")
    share = cluster.devices()[0].memory // MIB // 4
    with Taker(cluster, "--gres=shard:3") as neighbour, Taker(cluster, "--gres=shard:1") as greedy:
        taken, left = greedy.take(10000), neighbour.take(10000)
    print(f"layers={layers}: greedy {taken} MiB, neighbour {left} MiB, one shard {share} MiB")
    if layers:
        assert share - 1024 < taken <= share - 512
        assert 3 * share - 1024 < left <= 3 * share - 512
    else:
        assert taken > 3 * share > share > left


def test_status_attributes_real_memory_to_its_job(cluster):
    cluster.configure("")
    with Taker(cluster, "--gres=shard:1") as job:
        job.take(8)
        result = cluster.run(cluster.installation.command, "status", "--json", user="root")
        print(cluster.run(cluster.installation.command, "status", user="root").stdout)
    [gpu] = json.loads(result.stdout)["gpus"]
    [use] = gpu["jobs"]
    assert 2048 < use["used_bytes"] / MIB < 2048 + 1024
