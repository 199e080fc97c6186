"""With ConstrainDevices, a task sees only its own GPU, and Slurm numbers it 0."""

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import SRUN, shares, slurm_release
from tests.helpers import cgroups
from tests.helpers.clusters import TestCluster, wait_for

pytestmark = cgroups.MARKS


@pytest.fixture(scope="module")
def cluster(installation):
    conf = dict(cgroups.SLURM_CONF)
    if slurm_release() >= (23, 11):
        conf["SelectTypeParameters"] = "CR_Core,MULTIPLE_SHARING_GRES_PJ"
    settings, layout = "layers=env,driver on_error=fail", Layout.of([("a100", 2), ("a100", 8)])
    cluster = TestCluster(installation, settings, layouts=[layout], slurm_conf=conf)
    with cgroups.constrained(cluster):
        yield cluster


def tasks(cluster, arguments):
    """Each task's shares, by the GPUs that it can read."""
    script = "echo $(find ../dev -type c -readable -printf %f) $SHARDGUARD_PLAN"
    result = cluster.run("sh", "-c", f"{SRUN} {arguments} sh -c '{script}'")
    assert result.returncode == 0, result.stderr
    return sorted((line.split()[0], shares(line)) for line in result.stdout.splitlines())


def test_the_share_is_that_of_the_gpu_that_the_task_can_open(cluster):
    assert tasks(cluster, "--gres=shard:1") == [("nvidia0", [(1, 2, 1)])]
    cluster.wait_until_empty()
    holder = cluster.hold("--gres=shard:2")
    assert tasks(cluster, "--gres=shard:3") == [("nvidia1", [(3, 8, 1)])]
    cluster.cancel(holder)
    wait_for(lambda: not list((cluster.state_dir / "n1/jobs").iterdir()))


@pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm has per-task shards from 23.11 on")
def test_bound_tasks_each_get_their_own_gpus_share(cluster):
    wait_for(cluster.devices)
    expected = [("nvidia0", [(2, 2, 1)]), ("nvidia1", [(4, 8, 2)]), ("nvidia1", [(4, 8, 2)])]
    assert tasks(cluster, "-n3 --tres-per-task=gres/shard:2") == expected
