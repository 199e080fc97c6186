"""A whole card beside one in MIG mode, as Slurm's AutoDetect=nvml finds them, under ConstrainDevices."""

from pathlib import Path

import pytest

from shardguard.plan import Plan
from simulator.cards import Instance
from tests.cluster.shorthand import slurm_release
from tests.hardware.each_gpu import check_cuda_jobs
from tests.helpers import cgroups
from tests.helpers.clusters import PYTHON, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import Holder, after_readings
from tests.site.vendors.nodes import MIB, SETTINGS, Node

pytestmark = [
    *cgroups.MARKS,
    pytest.mark.skipif(
        slurm_release() < (23, 2), reason="Slurm 22.05 spreads shards over an instance's files"
    ),
]

# The sizes and the ids are those that NVIDIA's MIG user guide shows for an A100 of 40 GB.
LARGE, SMALL = Instance("3g.20gb", 19968, 2), Instance("1g.5gb", 4864, 7)
GRES = "gpu:3,shard:12"
# Slurm lists the whole card, and then the instances. It fills them with jobs in that order.
SIZES = (40960, LARGE.memory_mib, SMALL.memory_mib)


@pytest.fixture(scope="module")
def node(installation, module_kernel, public_module_path):
    gpus = SimulatedGpus(public_module_path, [40960] * 2, context_mib=100, names=["NVIDIA A100"] * 2)
    module_kernel.load_nvidia(gpus)
    instances = module_kernel.partition(gpus, 1, [LARGE, SMALL])
    cluster = Node(installation, GRES, ["Name=shard Count=12"], gpus, "nvml", constrained=True)
    cluster.uuids = [gpus.uuids[0], *instances]
    with cgroups.constrained(cluster, dev=Path("/dev")):
        yield cluster


@pytest.fixture
def cluster(node):
    node.configure(SETTINGS)
    yield node
    node.run("scancel", "--partition=gpu", user="root")
    node.wait_until_empty()
    assert node.drained() == []


def described(cluster):
    return [(gpu.uuid, gpu.memory // MIB, gpu.mig, gpu.shards) for gpu in cluster.devices()]


def fill(cluster, count):
    """Takes that many GPUs, so that the next job gets the one after them."""
    for _ in range(count):
        cluster.hold("--gres=shard:4")


def test_the_inventory_has_each_instances_own_memory_and_uuid(cluster):
    assert described(cluster) == list(zip(cluster.uuids, SIZES, (False, True, True), [4] * 3))
    findings = cluster.findings()
    assert "warning" not in findings and "fault" not in findings, findings


NVML = """
import pynvml as nvml
nvml.nvmlInit()
card = nvml.nvmlDeviceGetHandleByIndex(0)
if nvml.nvmlDeviceGetMigMode(card)[0]:
    card = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, 0)
print(nvml.nvmlDeviceGetMemoryInfo(card).total >> 20)
"""


@pytest.mark.parametrize("index", range(3))
def test_a_job_sees_and_is_held_to_its_share_of_its_own_gpu(cluster, index):
    fill(cluster, index)
    budget, number = SIZES[index] // 2, (0, 2, 3)[index]
    env = cluster.srun("--gres=shard:2").env
    assert env["SHARDGUARD_LIMIT_MB"] == str(budget - 512)
    assert Plan.decode(env["SHARDGUARD_PLAN"]).gpus[0].uuid == cluster.uuids[index]

    cluster.gpus.reset_peaks()
    take = f"{cluster.gpus.take_gpu_memory} --block 64"
    script = f'PYTHONPATH={cluster.installation.packages} {PYTHON} -c "$0"\n'
    script += f"{take}; sleep 1 | {take} --hold 1024 & {take}; wait"
    result = cluster.run("srun", "--gres=shard:2", "sh", "-c", script, NVML)
    assert result.stdout.splitlines()[0] == str(budget), result.stderr
    assert f"{budget - 900} MiB" in result.stdout.splitlines()[1]
    assert budget - 256 < cluster.gpus.peak(number) / MIB <= budget


def test_the_checks_for_real_hardware_pass_on_the_simulated(cluster):
    assert check_cuda_jobs(cluster) == [size // 2 for size in SIZES]


def test_the_agent_status_and_watch_judge_each_instance_by_itself(cluster, watch):
    holders = [
        Holder(cluster, mib, f"--gres=shard:{shards}") for mib, shards in ((9000, 4), (9000, 4), (2000, 1))
    ]
    whole, large, small = (holder.id for holder in holders)
    assert cluster.uses() == {
        whole: (0, 9100, 40960, False),
        large: (1, 9100, 19968, False),
        small: (2, 2100, 1216, True),
    }
    assert after_readings(cluster, small).gpus["2"].peak == 2100 * MIB
    wait_for(lambda: "uses 2100 MiB of GPU 2" in holders[2].told)
    service = watch(cluster, "--cancel-after=1")
    assert f"job={small} " in service.logged("event=cancelled")
    assert service.metrics()["gpu_info", "2", "n1", cluster.devices()[2].type, cluster.uuids[2]] == 1
    assert [holder.state for holder in holders[:2]] == ["RUNNING"] * 2


def test_a_card_that_is_partitioned_anew_has_its_new_sizes(cluster, module_kernel, watch):
    """First with the same device files, which Slurm does not notice. Then with others, and a restart."""
    service = watch(cluster)
    same_files = [LARGE._replace(profile="2g.10gb", memory_mib=9856), SMALL]
    uuids = list(module_kernel.partition(cluster.gpus, 1, same_files))
    wait_for(lambda: described(cluster)[1] == (uuids[0], 9856, True, 4))
    assert service.after_polls(2)["gpu_memory_bytes", "1"] == 9856 * MIB

    other_files = [Instance("4g.20gb", 19968, 1), Instance("2g.10gb", 9856, 5)]
    uuids = list(module_kernel.partition(cluster.gpus, 1, other_files))
    wait_for(lambda: described(cluster)[1:] == [("", 0, True, 4)] * 2)
    assert "cannot monitor GPU 2: NVML does not list it" in cluster.findings()
    cluster.stop_daemon("n1")
    cluster.start_daemon("n1")
    wait_for(lambda: described(cluster)[1:] == [(uuids[0], 19968, True, 4), (uuids[1], 9856, True, 4)])
    fill(cluster, 2)
    holder = Holder(cluster, 3000, "--gres=shard:2")
    assert "has 4.81 GiB of GPU memory" in holder.told
    assert cluster.uses()[holder.id] == (2, 3100, 4928, False)
