"""The daemons die, freeze and restart, and keep their secrets."""

import os
import re
import signal

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import ONE, SHOW, SRUN, THREE, TWO, caps, ours, said
from tests.helpers.clusters import wait_for


def launch_while(cluster, trouble, *arguments):
    """Starts a step, and has `trouble` strike between its grant and its launch."""
    prolog = cluster.work / "prolog.sh"
    prolog.write_text("#!/bin/sh\ntouch granted\nuntil [ -e go ]; do sleep 0.02; done\nrm granted go\n")
    prolog.chmod(0o755)
    with open(cluster.work / "stdout", "w") as stdout:
        step = cluster.popen(
            "sh", "-c", f"{SRUN} --prolog={prolog} {' '.join(arguments)} {SHOW}", stdout=stdout
        )
    wait_for((cluster.work / "granted").exists)
    trouble()
    cluster.run("touch", "go")
    # Slurm itself would wait 20 s for a silent controller, and the policy would then count as hung.
    return step, wait_for(lambda: caps((cluster.work / "stdout").read_text()))


def test_a_frozen_controller_still_gives_a_cap_and_exempts_nobody(start_cluster):
    cluster = start_cluster()
    cluster.configure(f"gpu_memory=16G timeout=3 on_error=fail exempt_users={cluster.user}")
    controller = cluster.pid("slurmctld")
    step, seen = launch_while(cluster, lambda: os.kill(controller, signal.SIGSTOP), "--gres=shard:2")
    os.kill(controller, signal.SIGCONT)
    assert len(said(step.communicate(timeout=60)[1])) == 1
    assert (seen, step.returncode) == ([TWO], 0)
    assert cluster.logged()[0].endswith("controller=silent")
    assert ours(cluster.srun("--gres=shard:2").env) == {}
    assert cluster.drained() == []


def test_a_dead_controller_still_gives_a_cap_and_so_does_its_successor(start_cluster):
    cluster = start_cluster(
        "gpu_memory=16G timeout=3 on_error=fail", layouts=[Layout.of([("a", 2), ("a", 8)])]
    )
    controller = cluster.pid("slurmctld")
    _, seen = launch_while(cluster, lambda: os.kill(controller, signal.SIGKILL), "--gres=shard:4")
    assert seen == [TWO]
    cluster.start_daemon("slurmctld")
    cluster.wait_for_nodes()
    assert cluster.srun("--gres=shard:3").env["SHARDGUARD_LIMIT_MB"] == "5632"
    assert not cluster.logged()[-1].endswith("controller=silent")


def job_between(cluster, event):
    """The caps of a job's steps, before and after `event`."""
    script = (
        f"{SRUN} {SHOW}; touch waiting; until [ -e go ]; do sleep 0.02; done; {SRUN} --gres=shard:1 {SHOW}"
    )
    cluster.run("sbatch", "--gres=shard:3", "-o", "out", "--wrap", script)
    wait_for((cluster.work / "waiting").exists)
    event()
    (cluster.work / "go").touch()
    cluster.wait_until_empty()
    assert cluster.drained() == []
    return caps((cluster.work / "out").read_text())


def keepers(cluster):
    return cluster.running("agent.main()")


@pytest.mark.parametrize("daemon", ["slurmctld", "n1"])
def test_a_running_job_outlasts_a_restart(start_cluster, daemon):
    cluster = start_cluster("gpu_memory=16G layers=env,driver on_error=fail")

    def restart():
        cluster.stop_daemon(daemon)
        if daemon == "n1":
            wait_for(lambda: not keepers(cluster))
        cluster.start_daemon(daemon)
        cluster.wait_for_nodes()

    assert job_between(cluster, restart) == [THREE, ONE]
    wait_for(lambda: len(keepers(cluster)) == 1)
    assert list((cluster.state_dir / "n1/jobs").iterdir()) == []


def test_a_running_job_outlasts_a_reconfiguration(start_cluster):
    cluster = start_cluster("gpu_memory=16G on_error=fail")

    def reconfigure():
        cluster.slurm_conf["SlurmdDebug"] = "error"  # which also quietens a plain slurmd -G
        cluster.write_slurm_conf()
        (cluster.state_dir / "n1/inventory").unlink(missing_ok=True)
        assert cluster.run("scontrol", "reconfigure", user="root").returncode == 0
        cluster.wait_for_nodes()

    assert job_between(cluster, reconfigure) == [THREE, ONE]
    wait_for(lambda: len(keepers(cluster)) == 1)
    wait_for(lambda: [device.shards for device in cluster.devices()] == [4, 4])


def test_private_jobs_and_nodes_are_no_obstacle(start_cluster):
    cluster = start_cluster("gpu_memory=16G", slurm_conf={"PrivateData": "jobs,nodes,partitions"})
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE
    assert "silent" not in cluster.logged()[0]


def job_queries(cluster):
    counted = re.search(r"REQUEST_JOB_INFO_SINGLE +\( *\d+\) count:(\d+)", cluster.run("sdiag").stdout)
    return int(counted[1]) if counted else 0


def test_a_step_of_64_tasks_makes_one_job_query_on_each_node(start_cluster):
    cluster = start_cluster("headroom=0", layouts=[Layout.of([("a100", 4)])] * 2)
    cluster.srun("--gres=gpu:1")
    assert job_queries(cluster) == 0
    result = cluster.run("sh", "-c", f"{SRUN} -N2 -n64 --ntasks-per-node=32 --gres=shard:2 {SHOW}")
    assert caps(result.stdout) == ["0.015625"] * 64
    assert len(said(result.stderr)) == 1
    assert job_queries(cluster) == 2
