"""`--shardguard=grow` under a real slurmdbd's limits."""

from tests.cluster.test_grow import GROW, Job
from tests.helpers.clusters import wait_for
from tests.site.accounting.cluster import NODES, AccountingCluster


def test_a_job_grows_within_its_qos_and_waits_beyond_it(installation):
    cluster = AccountingCluster(
        installation, nodes=NODES[2:], slurm_conf={"AccountingStorageEnforce": "limits"}
    )
    cluster.slurm_conf["AuthInfo"] = f"socket={cluster.folder}/munge/socket,cred_expire=5"
    cluster.write_slurm_conf()
    with cluster:
        cluster.sacctmgr("modify", "qos", "normal", "set", "MaxTRESPerJob=gres/shard=2")
        wait_for(lambda: "gres/shard=2" in cluster.run("scontrol", "show", "assoc_mgr", "flags=qos").stdout)
        within, beyond = (
            Job(cluster, f"--gres=shard:1 {GROW}", f"take-gpu-memory {n}") for n in (5000, 9000)
        )
        assert (within.wait(), within.runs()) == ("COMPLETED", [1, 2]), within.output()
        wait_for(lambda: beyond.field("Reason") == ["QOSMaxGRESPerJob"], 60)
        assert beyond.runs() == [1, 2], "it allocates little by little"
        states = ["sacct", "-nPXD", "-j", within.id, "--format=State"]
        wait_for(lambda: cluster.run(*states).stdout.split() == ["REQUEUED", "COMPLETED"])
