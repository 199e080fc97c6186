"""Slurm 26.11's ConstrainDeviceMemory. An older Slurm runs the jobs, and the tests write its cgroup files."""

import re
from pathlib import Path

import pytest

from shardguard.inventory.slurmd import Slurmd
from shardguard.plan import Plan
from shardguard.sandbox.cluster import find_program
from tests.cluster.shorthand import ours, said, slurm_release
from tests.helpers import cgroups
from tests.helpers.clusters import PYTHON
from tests.helpers.simgpu import SimulatedGpus
from tests.site.vendors.nodes import Node

pytestmark = cgroups.MARKS

GIB = 1 << 30
FIRST, SECOND = "nvidia/0000:01:00/vidmem", "nvidia/0000:02:00/vidmem"
FORGED = "--export=ALL,SLURM_SHARD_MEM_PER_GPU=0000:01:00.0=3002M"


@pytest.fixture(scope="module")
def node(installation, module_kernel, public_module_path):
    gpus = SimulatedGpus(public_module_path, [16384] * 2)
    module_kernel.load_nvidia(gpus)
    module_kernel.register_dmem({FIRST: 16 * GIB, SECOND: 16 * GIB})
    lines = ["Name=gpu Type=a100 File=/dev/nvidia[0-1]", "Name=shard Count=8"]
    cluster = Node(installation, "gpu:a100:2,shard:8", lines, gpus, constrained=True)
    with cgroups.constrained(cluster, dev=Path("/dev")):
        yield cluster


@pytest.fixture
def cluster(node):
    node.configure("allow_off=no on_error=fail")
    yield node
    node.run("scancel", "--partition=gpu", user="root")
    node.wait_until_empty()


def limited_job(cluster, kernel, shards, limits):
    """The flag for a step in a new job, and that job's cgroup."""
    job = cluster.hold(f"--gres=shard:{shards}")
    flag = f"--jobid={job}"
    listing = cluster.run("srun", flag, "--overlap", "cat", "/proc/self/cgroup").stdout
    cgroup = re.search(rf":(/\S*/job_{job})/", listing)[1]
    kernel.limit_dmem(cgroup, {FIRST: "max", SECOND: "max", **limits})
    return (flag, "--overlap"), cgroup


@pytest.mark.parametrize("forged", [FORGED, "--export=ALL,SLURM_SHARD_MEM_PER_GPU=x"])
def test_the_variable_alone_frees_no_job(cluster, forged):
    env = cluster.srun(forged, "--gres=shard:1").env
    assert "SLURM_SHARD_MEM_PER_GPU" in env and env["SHARDGUARD_LIMIT_MB"] == "3584"


def test_the_health_check_passes_on_a_kernel_that_can_limit_gpu_memory(cluster):
    result = cluster.run(cluster.installation.command, "check", "--health", user="root")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_where_slurm_limits_a_job_it_gets_no_cap_but_the_notice_and_no_preallocation(cluster, module_kernel):
    step, _ = limited_job(cluster, module_kernel, 1, {FIRST: 4 * GIB})
    result = cluster.srun(*step)
    assert {name: value for name, value in ours(result.env).items() if "WROTE" not in name} == {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }
    assert said(result.stderr) == [
        "shardguard: this job has 4 GiB of GPU memory (1 of 4 shards of a 16 GiB a100); Slurm limits it"
    ]
    assert cluster.logged()[-1].endswith("cap=none reason=slurm_enforces")
    assert "Slurm limits" in cluster.run("srun", *step, "shardguard", "explain").stdout
    shown = ["shardguard", "exec", "--", "sh", "-c", "echo ${SHARDGUARD_PLAN:-none}"]
    assert cluster.run("srun", *step, *shown).stdout == "none\n"
    assert said(cluster.srun(*step, "--shardguard=quiet").stderr) == []
    cluster.configure("mode=report")
    assert ours(cluster.srun(*step).env) == {}


def test_a_limit_on_another_gpu_or_above_the_job_is_not_the_jobs(cluster, module_kernel):
    step, cgroup = limited_job(cluster, module_kernel, 1, {SECOND: 4 * GIB})
    module_kernel.limit_dmem(cgroup.rpartition("/")[0], {FIRST: 15 * GIB})
    assert cluster.srun(*step, FORGED).env["SHARDGUARD_LIMIT_MB"] == "3584"


CAPS = """
from shardguard.hook import caps
plan = caps.current_plan()
print(*(caps.cap_of(plan, ordinal).fraction for ordinal in caps.ordinals(plan)))
"""


@pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm gives shards of two GPUs from 23.11 on")
def test_where_slurm_limits_one_of_two_gpus_the_other_is_capped(cluster, module_kernel):
    cluster.configure("layers=env,python")  # so that the hook's fractions are of the real card
    cluster.hold("--gres=shard:3"), cluster.hold("--gres=shard:2")
    step, _ = limited_job(cluster, module_kernel, 3, {FIRST: 4 * GIB})
    plan = Plan.decode(cluster.srun(*step).env["SHARDGUARD_PLAN"])
    assert [(gpu.step, gpu.is_limited) for gpu in plan.gpus] == [(1, True), (2, False)]
    package = f"PYTHONPATH={cluster.installation.packages}"
    assert cluster.run("srun", *step, "env", package, PYTHON, "-c", CAPS).stdout == "1.0 0.46875\n"


def test_a_named_region_does_not_keep_the_gpus_from_being_listed(cluster, monkeypatch):
    """The second slurmd has no cgroups, in which Slurm 26.11 looks for it. Older releases refuse the key."""
    monkeypatch.setenv("SLURM_CONF", str(cluster.folder / "work/slurm.conf"))
    (cluster.work / "slurm.conf").write_text((cluster.etc / "slurm.conf").read_text())
    lines = [f"Name=gpu Type=a100 File=/dev/nvidia0 DmemRegion={FIRST}", "Name=shard Count=8"]
    lines.insert(1, 'Name=gpu dmemregion="off" Type=a100 File=/dev/nvidia1')
    (cluster.work / "gres.conf").write_text("\n".join(lines))
    assert [gpu.shards for gpu in Slurmd(find_program("slurmd"), "n1").devices(60)] == [4, 4]
