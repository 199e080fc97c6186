"""Slurm samples nothing on MIG, and its accounting does not say which instance a job had."""

from shardguard.sandbox.config import Layout
from simulator.cards import Instance
from tests.commands.running import MIB, report
from tests.helpers import cgroups
from tests.helpers.clusters import wait_for
from tests.helpers.quick import slow
from tests.site.accounting.cluster import AccountingCluster
from tests.site.vendors import kernel

pytestmark = [*cgroups.MARKS, slow]


def test_the_note_gives_a_job_its_peak_and_its_instances_size(installation):
    with kernel.simulated() as simulated:
        cluster = AccountingCluster(installation, nodes=[[("a100", 4, 40960)]])
        simulated.load_nvidia(cluster.machines["n1"])
        simulated.partition(
            cluster.machines["n1"], 0, [Instance("3g.20gb", 19968, 2), Instance("1g.5gb", 4864, 7)]
        )
        cluster.nodes["n1"] = Layout("gpu:2,shard:8", ("Name=shard Count=8",))
        cluster.write_slurm_conf()
        with cluster:
            wait_for(lambda: [device.memory // MIB for device in cluster.devices()] == [19968, 4864])
            job = cluster.submit("take-gpu-memory 3000", "--gres=shard:3")
            cluster.wait_until_recorded()
            (run,) = report(cluster, "usage", job)["runs"]
    assert (run["peak_bytes"], run["budget_bytes"], run["would_do_shards"]) == (3000 * MIB, 14976 * MIB, 1)
