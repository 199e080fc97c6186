"""AMD's GPUs, as Slurm's AutoDetect=rsmi finds them in a simulated sysfs. No ROCm program runs."""

import contextlib
import subprocess

import pytest

from shardguard.plan import Plan
from tests.cluster.shorthand import said, slurm_release
from tests.helpers import cgroups
from tests.helpers.clusters import PYTHON, wait_for
from tests.site.monitor.actors import after_readings
from tests.site.vendors.kernel import AmdGpu
from tests.site.vendors.nodes import MIB, SETTINGS, Node

pytestmark = cgroups.MARKS

# The first UUID is an MI100's, from https://github.com/ROCm/amdgpu/issues/173. The second card has none.
GPUS = [AmdGpu(129, 0x43, 65520, 0x95386651081ADD54), AmdGpu(130, 0x83, 32768)]
UUID = "GPU-95386651081add54"


@pytest.fixture(scope="module")
def node(installation, module_kernel):
    module_kernel.drm_device(128, "0000:02:00.0", vendor="0x8086")  # a processor's own graphics
    module_kernel.load_amdgpu(GPUS)
    with Node(installation, "gpu:2,shard:8", ["Name=shard Count=8"], detect="rsmi") as started:
        wait_for(lambda: [gpu.memory for gpu in started.devices()] == [gpu.memory_mib * MIB for gpu in GPUS])
        yield started


@pytest.fixture
def cluster(node):
    node.configure(SETTINGS)
    yield node
    node.run("scancel", "--partition=gpu", user="root")
    node.wait_until_empty()
    assert node.drained() == []


@contextlib.contextmanager
def holding(cluster, kernel, held, *flags):
    """A job whose process holds so many MiB, by render minor. Gives the job's id and its srun."""
    srun = cluster.popen("srun", *flags, "sh", "-c", "echo $SLURM_JOB_ID $$; exec cat", stdin=subprocess.PIPE)
    job, pid = map(int, srun.stdout.readline().split())
    with kernel.on_amd(pid, {minor: mib * MIB for minor, mib in held.items()}):
        yield job, srun


def test_a_job_gets_a_receipt_from_the_agents_readings(cluster, module_kernel):
    with holding(cluster, module_kernel, {129: 2048}, "--gres=shard:3") as (job, srun):
        readings = cluster.state_dir / f"n1/jobs/{job}/readings"
        wait_for(lambda: readings.exists() and int(readings.read_text().split()[2]) >= 4)
        errors = srun.communicate("", timeout=60)[1]
    assert said(errors)[-1] == "shardguard: sampled peak 2 of 47.98 GiB; 1 shard would do (--gres=shard:1)"


def test_the_inventory_has_each_cards_file_uuid_and_address(cluster):
    assert [(gpu.file, gpu.vendor, gpu.uuid, gpu.pci, gpu.shards) for gpu in cluster.devices()] == [
        ("/dev/dri/renderD129", "amd", UUID, "0000:43:00.0", 4),
        ("/dev/dri/renderD130", "amd", "", "0000:83:00.0", 4),
    ]


def test_the_default_layers_give_fractions_of_the_true_card_and_no_library(cluster):
    result = cluster.run("srun", "--gres=shard:1", "true")
    (notice,) = said(result.stderr)
    assert "this job has 15.99 GiB of GPU memory, 15.49 GiB per process (1 of 4 shards" in notice
    env = cluster.srun("--gres=shard:1").env
    assert (env["ROCR_VISIBLE_DEVICES"], env["SHARDGUARD_LIMIT_MB"]) == ("0", "15868")
    assert env["PYTORCH_ALLOC_CONF"] == "per_process_memory_fraction:0.242185"
    assert env["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.242185"
    assert not {"CUDA_VISIBLE_DEVICES", "SHARDGUARD_LEDGER", "APPTAINER_MOUNT"} & set(env)
    assert "libshardguard.so" not in env.get("LD_PRELOAD", "")
    assert env["SLURM_SHARDGUARD_DECISION"].endswith("layers=env,python")


def test_view_stands_aside_on_a_node_that_has_no_inventory_yet(cluster):
    cluster.configure(f"{SETTINGS} state_dir={cluster.folder}/elsewhere shards_per_gpu=4")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"


def test_the_notice_and_check_say_what_holds(cluster):
    findings = cluster.findings()
    assert "ok: GPU 0,1 is not run by NVIDIA's Linux driver, so only env, python can hold there" in findings
    assert "warning" not in findings and "fault" not in findings, findings
    cluster.configure("layers=driver,view")
    assert (
        "warning: GPU 0,1 is not run by NVIDIA's Linux driver, so nothing is capped there"
        in cluster.findings()
    )
    assert "nothing is capped" in cluster.run("srun", "--gres=shard:1", "true").stderr


def test_compute_share_changes_nothing_and_check_says_so(cluster):
    control = cluster.srun("--gres=shard:1").env
    cluster.configure("compute=share")
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_PLAN"] == control["SHARDGUARD_PLAN"]
    assert "warning: compute=share changes nothing" in cluster.findings()


def test_check_asks_for_nothing_that_only_the_library_needs(cluster):
    with open(cluster.etc / "plugstack.conf", "a") as plugstack:
        print("optional /opt/spank_pyxis.so", file=plugstack)
    findings = cluster.findings()
    assert "warning" not in findings and "fault" not in findings, findings


def test_a_job_that_can_get_no_ledger_needs_none(cluster):
    jobs = cluster.state_dir / "n1/jobs"
    jobs.chmod(0o777)
    try:
        assert len(said(cluster.srun("--gres=shard:1").stderr)) == 1
        assert "cannot keep the state" in cluster.logged()[-2] and "ledger" not in cluster.logged()[-1]
    finally:
        jobs.chmod(0o755)


def test_a_command_outside_the_steps_gets_the_card_in_rocms_variable(cluster):
    jobs = [cluster.hold("--gres=shard:3") for _ in GPUS]
    show = ["sh", "-c", "echo $ROCR_VISIBLE_DEVICES $SHARDGUARD_LIMIT_MB $CUDA_VISIBLE_DEVICES"]
    seen = [cluster.run("shardguard", "exec", job, "--", *show).stdout.strip() for job in jobs]
    assert seen == [f"{UUID} 48628", "1 24064"]


def test_the_agent_keeps_a_jobs_peak_and_tells_it_that_it_is_over(cluster, module_kernel):
    with holding(cluster, module_kernel, {129: 20000}, "--gres=shard:1") as (job, srun):
        assert after_readings(cluster, job).gpus["0"].peak == 20000 * MIB
        assert "holds 20000 MiB of GPU 0; without the driver layer" in srun.communicate(timeout=30)[1]


def test_status_and_watch_count_each_process_and_cancel_only_the_job_that_is_over(
    cluster, module_kernel, watch
):
    with (
        holding(cluster, module_kernel, {129: 40000}, "--gres=shard:4") as (fitting, neighbour),
        holding(cluster, module_kernel, {130: 9000}, "--gres=shard:1") as (greedy, srun),
    ):
        assert cluster.uses() == {fitting: (0, 40000, 65520, False), greedy: (1, 9000, 8192, True)}
        service = watch(cluster, "--cancel-after=2")
        metrics = service.metrics()
        assert metrics["job_used_bytes", "1", str(greedy), cluster.user] == 9000 * MIB
        assert metrics["gpu_memory_bytes", "0"] == 65520 * MIB
        assert metrics["source_up", "amdgpu"] == 1 and ("source_up", "nvml") not in metrics
        assert f"job={greedy} " in service.logged("event=cancelled")
        assert "over its budget of 8192 MiB" in srun.communicate(timeout=30)[1]
        assert neighbour.poll() is None


CAPS = """
from shardguard.hook import caps
plan = caps.current_plan()
print(*(caps.cap_of(plan, ordinal).mib for ordinal in caps.ordinals(plan)))
"""


@pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm gives shards of two GPUs from 23.11 on")
def test_the_hook_follows_each_gpu_through_rocms_two_lists(cluster):
    """The hooks of PyTorch and JAX take each device's cap from `cap_of`."""
    other = cluster.hold("--gres=shard:3")
    plan = Plan.decode(cluster.srun("--gres=shard:5").env["SHARDGUARD_PLAN"])
    assert [(gpu.id, gpu.step) for gpu in plan.gpus] == [("0", 1), ("1", 4)], other
    changes = {
        "": "15868 32256",
        "ROCR_VISIBLE_DEVICES=1,0": "32256 15868",
        f"ROCR_VISIBLE_DEVICES=1,{UUID}": "32256 15868",
        "HIP_VISIBLE_DEVICES=1": "32256",
        "ROCR_VISIBLE_DEVICES=1,0 CUDA_VISIBLE_DEVICES=1": "15868",
        "HIP_VISIBLE_DEVICES=0 CUDA_VISIBLE_DEVICES=1": "15868",
        "-u ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES=1,0": "32256 15868",
    }
    package = f"PYTHONPATH={cluster.installation.packages}"
    script = "\n".join(f'env {change} {package} {PYTHON} -c "$0"' for change in changes)
    result = cluster.run("srun", "--gres=shard:5", "sh", "-c", script, CAPS)
    assert result.stdout.splitlines() == list(changes.values()), result.stderr
