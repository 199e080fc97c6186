"""`--shardguard=grow` under a real slurmdbd's limits, on simulated GPUs of 16 GiB and 8 shards."""

import pytest

from tests.cluster.test_grow import GROW, Job
from tests.helpers.clusters import wait_for
from tests.site.accounting.cluster import AccountingCluster

# The association allows 3 shards for each job. Each QOS has its own settings.
QOS = {
    "job": "MaxTRESPerJob=gres/shard=2",
    "node": "MaxTRESPerNode=gres/shard=2",
    "user": "MaxTRESPerUser=gres/shard=2",
    "wide": "MaxTRESPerJob=gres/shard=8",
    "over": "MaxTRESPerJob=gres/shard=8 Flags=OverPartQOS",
    "twice": "LimitFactor=2",
}
# The flags, the MiB that the job allocates little by little, each run's shards, and the limit that it meets.
CASES = {
    "within its association": ("", 5000, [1, 2, 3], None),
    "beyond its association": ("", 7000, [1, 2, 3], 3),
    "beyond its QOS": ("--qos=job", 5000, [1, 2], 2),
    "beyond its QOS's limit per node": ("--qos=node", 5000, [1, 2], 2),
    "beyond its QOS's limit per user": ("--qos=user", 5000, [1, 2], 2),
    "with a QOS that lifts its association's limit": ("--qos=wide", 7000, [1, 2, 8], None),
    "with a QOS that doubles its association's limit": ("--qos=twice", 7000, [1, 2, 6], None),
    "beyond its partition's QOS": ("--qos=wide -p small", 5000, [1, 2], 2),
    "with a QOS that overrides its partition's": ("--qos=over -p small", 5000, [1, 2, 8], None),
    "on two nodes": ("-N2", 5000, [1], 1),
}


@pytest.fixture(scope="module")
def cluster(installation):
    conf = {"AccountingStorageEnforce": "limits", "PrivateData": "accounts,jobs,usage,users"}
    cluster = AccountingCluster(installation, nodes=[[("t4", 8, 16384)] * 4] * 2, slurm_conf=conf)
    cluster.slurm_conf["AuthInfo"] = f"socket={cluster.folder}/munge/socket,cred_expire=5"
    cluster.write_slurm_conf()
    with cluster:
        for name, settings in QOS.items():
            cluster.sacctmgr("add", "qos", name, *settings.split())
        cluster.sacctmgr("modify", "account", "physics", "set", f"qos+={','.join(QOS)}")
        cluster.sacctmgr("modify", "account", "physics", "set", "MaxTRESPerJob=gres/shard=3")
        limits = ["scontrol", "show", "assoc_mgr", "flags=assoc"]
        wait_for(lambda: "gres/shard=3" in cluster.run(*limits).stdout)
        made = cluster.run("scontrol", "create", "PartitionName=small", "Nodes=ALL", "QOS=job", user="root")
        assert made.returncode == 0, made.stderr
        yield cluster


@pytest.fixture(scope="module")
def jobs(cluster):
    return {
        name: Job(cluster, f"--gres=shard:1 {GROW} {flags}", f"take-gpu-memory {mib}")
        for name, (flags, mib, *_) in CASES.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_a_job_gets_the_most_that_its_limits_allow(jobs, case):
    job, (*_, runs, limit) = jobs[case], CASES[case]
    assert (job.wait(), job.runs()) == ("FAILED" if limit else "COMPLETED", runs), job.output()
    if limit:
        assert job.told()[-1].endswith(f"more than the limit of its QOS or account (shard:{limit})")


def test_accounting_has_each_run(cluster, jobs):
    job = jobs["within its association"]
    job.wait()
    states = ["sacct", "-nPXD", "-j", job.id, "--format=State"]
    wait_for(lambda: cluster.run(*states).stdout.split() == ["REQUEUED", "REQUEUED", "COMPLETED"])
