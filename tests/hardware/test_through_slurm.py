"""The whole product on a real GPU: a sandbox's srun, the inventory from real NVML, and real PyTorch."""

import json
import subprocess

import pytest

from shardguard.check.findings import FAULT
from tests.hardware import machine

MIB = 1 << 20

# For each line of input, takes up to that many blocks of 256 MiB, and says how many MiB it holds.
TAKER = """
import os, sys, torch
held = [torch.ones(1, device="cuda")]
print(os.environ["SLURM_JOB_ID"], torch.cuda.mem_get_info()[1], flush=True)
for line in sys.stdin:
    try:
        for _ in range(int(line)):
            held.append(torch.ones(256 << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    print(256 * (len(held) - 1), flush=True)
"""


@pytest.fixture
def shared(node):
    node.need("torch")
    return node.cluster


class Taker:
    def __init__(self, cluster, *arguments):
        command = ["srun", *arguments, machine.PYTHON, "-W", "ignore", "-c", TAKER]
        self._step = cluster.popen(*command, stdin=subprocess.PIPE, stderr=None)
        self.id, self.total = map(int, self._step.stdout.readline().split())

    def take(self, blocks):
        print(blocks, file=self._step.stdin, flush=True)
        return int(self._step.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._step.communicate(timeout=60)


def test_check_job_passes(node):
    checked = node.cluster.run(node.cluster.installation.command, "check", "--job", "--json")
    print(checked.stdout, checked.stderr)
    found = json.loads(checked.stdout)["checks"]
    assert found and not [each["message"] for each in found if each["level"] == FAULT]
    assert checked.returncode == 0


def test_the_inventory_has_the_memory_that_cuda_sees(shared, real_gpu):
    [device] = shared.devices()
    with Taker(shared, "--gres=shard:1", "--shardguard=off") as job:
        print(
            f"nvidia-smi {real_gpu.memory_mib} MiB, inventory {device.memory / MIB}, CUDA {job.total / MIB}"
        )
        assert device.uuid == real_gpu.uuid
        assert abs(device.memory - job.total) < 16 * MIB


@pytest.mark.parametrize("layers", [None, "env,python", "env,python,driver"])
def test_a_greedy_job_leaves_its_neighbour_its_share_only_with_the_plugin(node, cluster, layers):
    node.need("torch")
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


def test_status_attributes_real_memory_to_its_job(shared):
    with Taker(shared, "--gres=shard:1") as job:
        job.take(8)
        result = shared.run(shared.installation.command, "status", "--json", user="root")
        print(shared.run(shared.installation.command, "status", user="root").stdout)
    [gpu] = json.loads(result.stdout)["gpus"]
    [use] = [use for use in gpu["jobs"] if use["id"] == job.id]
    assert 2048 < use["used_bytes"] / MIB < 2048 + 1024
