"""A policy process beside Slurm's own clean-up of a step, under configurations in which the two can meet.

Under cgroup v2, Slurm kills what is left in the step's cgroup, or waits for it. Under `contain_spank`, it
runs the task_exit hook in a process of its own.
"""

import shutil
from pathlib import Path

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import ONE, SHOW, caps, on_terminal, slurm_release
from tests.cluster.test_receipts import SPARE, TAKE, last_account, receipts, shell
from tests.helpers.cgroups import UnifiedCluster
from tests.helpers.clusters import compiled, wait_for
from tests.helpers.simgpu import SimulatedGpus

pytestmark = pytest.mark.root

CONTAINED = {"SlurmdParameters": "config_overrides,contain_spank"}
NEEDS_24_05 = pytest.mark.skipif(slurm_release() < (24, 5), reason="contain_spank came with Slurm 24.05")
SLOW_PLUGIN = """
#include <slurm/spank.h>
#include <unistd.h>
SPANK_PLUGIN(slow, 1)
int slurm_spank_user_init(spank_t spank, int count, char **words) { return spank_remote(spank) && sleep(8); }
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((False, {}), id="warm"),
        pytest.param((True, {}), id="embedded"),
        pytest.param((False, CONTAINED), id="warm, contain_spank", marks=NEEDS_24_05),
        pytest.param((True, CONTAINED), id="embedded, contain_spank", marks=NEEDS_24_05),
    ],
)
def shared_cluster(request, installation, public_module_path):
    embedded, conf = request.param
    gpus = SimulatedGpus(public_module_path / str(request.param_index), [16384], context_mib=400)
    conf = {"UnkillableStepTimeout": "30", "MessageTimeout": "6", **conf}
    layouts = [Layout.of([("a100", 4)])]
    with UnifiedCluster(installation, "", gpus, layouts, embedded=embedded, slurm_conf=conf) as cluster:
        Path(shutil.copy(Path(__file__).with_name("take.py"), cluster.work)).chmod(0o644)
        assert "/step_0/user/" in shell(cluster, "srun cat /proc/self/cgroup")
        yield cluster


def test_every_job_that_used_no_gpu_has_its_account(cluster):
    before = len(cluster.accounts())
    for _ in range(5):
        shell(cluster, "srun --gres=shard:1 true")
    cluster.wait_until_empty()
    assert [(each.used, each.doubts) for each in cluster.accounts()[before:]] == [("no", set())] * 5
    assert not list(cluster.state_dir.glob("n1/jobs/*/ledger"))  # a late reading can keep a folder itself


def test_a_step_that_used_no_gpu_costs_its_job_no_advice(cluster):
    output = cluster.sbatch(f"srun true; srun {TAKE} 1648; srun true", "--gres=shard:3")
    assert (receipts(output), last_account(cluster).doubts) == ([SPARE], set())


def test_a_step_with_a_terminal_has_its_receipt_there(cluster):
    assert receipts(shell(cluster, on_terminal(f"srun --gres=shard:3 --pty {TAKE} 1648"))) == [SPARE]


def test_a_step_that_fails_before_it_has_a_task_drains_no_node(cluster):
    """From 25.05, Slurm waits for slurmstepd's forks without killing them, and calls no hook first."""
    submitted = cluster.run("sbatch", "--gres=shard:1", "-o", "/dev/null/output", "--wrap", "true")
    assert submitted.returncode == 0
    cluster.wait_until_empty()
    assert "Could not open stdout file" in cluster.log()
    assert cluster.drained() == []
    wait_for(lambda: not cluster.named("shardguard"))


def test_tasks_that_another_plugin_holds_up_are_still_capped_by_the_jobs_record(cluster, public_path):
    """The agent has left no inventory in this state_dir, so before Slurm 23.11 a launch runs `slurmd -G`."""
    cluster.configure(f"gpu_memory=16G state_dir={public_path}/state")
    conf = cluster.etc / "plugstack.conf"
    conf.write_text(f"{conf.read_text()}required {compiled(SLOW_PLUGIN, public_path / 'slow.so')}\n")
    lines, accounts = len(cluster.logged()), len(cluster.accounts())
    command = f"srun --gres=shard:1 -n2 --shardguard=procs=1 {SHOW}"
    for step in [cluster.popen("sh", "-c", command, user=user) for user in (cluster.user, "root")]:
        output, errors = step.communicate(timeout=60)
        assert caps(output) == [ONE, ONE] and "error" not in errors
    cluster.wait_until_empty()
    assert "silent" not in "".join(cluster.logged()[lines:])
    assert [each.doubts for each in cluster.accounts()[accounts:]] == [set(), set()]
