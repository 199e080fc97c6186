"""`shardguard check` holds the exemptions against a real slurmdbd's accounts and QOS."""

import pytest

from tests.commands.test_check import found
from tests.site.accounting.cluster import NODES, AccountingCluster


@pytest.fixture(scope="module")
def cluster(installation):
    conf = {"SlurmctldParameters": "rl_enable"}
    with AccountingCluster(installation, nodes=NODES[2:], slurm_conf=conf) as cluster:
        cluster.sacctmgr("add", "account", "science")
        cluster.sacctmgr("add", "account", "optics", "parent=science")
        cluster.sacctmgr("add", "account", "lasers-and-other-coherent-light", "parent=optics")
        cluster.sacctmgr("add", "user", cluster.user, "account=science,optics")
        cluster.sacctmgr("add", "qos", "urgent")
        yield cluster


def warnings(cluster, settings, **options):
    cluster.configure(settings)
    return [line for line in found(cluster, "warning", **options).split("\n") if "exempt_" in line]


def test_a_sub_accounts_job_is_capped_and_check_says_so(cluster):
    assert warnings(cluster, "exempt_accounts=science") == [
        "exempt_accounts= names 'science', but not its sub-accounts, whose jobs are capped; "
        "to exempt them, add lasers-and-other-coherent-light,optics"
    ]
    for account, is_capped in (("science", False), ("optics", True)):
        env = cluster.srun("--gres=shard:1", f"--account={account}").env
        assert (env["SLURM_JOB_ACCOUNT"], "SHARDGUARD_PLAN" in env) == (account, is_capped)


def test_a_misspelt_account_or_qos_is_named(cluster):
    assert warnings(cluster, "exempt_accounts=sceince exempt_qos=urgnet,zz", user="root") == [
        "exempt_accounts= names 'sceince', which Slurm's accounting lacks; did you mean science?",
        "exempt_qos= names 'urgnet', which Slurm's accounting lacks; did you mean urgent?",
        "exempt_qos= names 'zz', which Slurm's accounting lacks",
    ]


def test_a_whole_tree_in_any_case_passes(cluster):
    settings = "exempt_accounts=Science,optics,lasers-and-other-coherent-light,physics exempt_qos=URGENT"
    assert warnings(cluster, settings) == []


def test_where_slurmdbd_is_down_check_says_what_it_cannot_know(cluster):
    cluster.stop_daemon("slurmdbd")
    (warning,) = warnings(cluster, "exempt_accounts=science")
    assert warning.startswith("cannot check exempt_accounts= from this machine: sacctmgr")
