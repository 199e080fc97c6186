"""The sandbox keeps to itself."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardguard.errors import SetupError
from shardguard.sandbox.cluster import Cluster, free_ports
from shardguard.sandbox.config import Layout
from tests.helpers.clusters import OTHER_USER, PYTHON, wait_for


def alive(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def listening(pids):
    """The local addresses of the TCP sockets on which these processes listen."""
    sockets = set()
    for pid in pids:
        for fd in Path(f"/proc/{pid}/fd").glob("*"):
            try:
                sockets.add(os.readlink(fd))
            except OSError:
                continue
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()
    ]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_it_listens_on_loopback_only_and_leaves_nothing(start_cluster):
    cluster = start_cluster()
    step = cluster.popen("srun", "--gres=shard:1", "sh", "-c", "setsid sleep 600 & echo started; wait")
    assert step.stdout.readline() == "started\n"
    pids = [step.pid, *cluster.processes()]
    assert listening([step.pid])
    assert set(listening(pids)) == {"0100007F"}
    cluster.stop()
    assert (alive(pids), cluster.folder.exists()) == ([], False)


def test_it_ignores_the_cluster_that_the_machine_belongs_to(start_cluster, monkeypatch):
    for name in ("SLURM_CONF", "SLURM_JOB_ID", "SLURM_PARTITION", "SBATCH_PARTITION", "SHARDGUARD"):
        monkeypatch.setenv(name, "off")
    cluster = start_cluster()
    assert cluster.srun("--gres=shard:1").env["SHARDGUARD_FRACTION"] == "0.25"


OWNER = """
import sys
from pathlib import Path
from shardguard.installation import Installation
from shardguard.sandbox.cluster import Cluster

with Cluster(Installation(Path(sys.argv[1])), "gpu_memory=16G") as cluster:
    print(cluster.run("srun", "--gres=shard:1", "printenv", "XLA_PYTHON_CLIENT_MEM_FRACTION").stdout.strip())
    print(cluster.folder, *cluster.processes(), flush=True)
    sys.stdin.read()
"""


def test_an_ordinary_user_can_run_it_and_nothing_outlives_a_killed_owner(installation):
    user = {"user": OTHER_USER, "group": OTHER_USER, "extra_groups": []} if os.geteuid() == 0 else {}
    env = {"PYTHONPATH": str(installation.packages), "PATH": "/usr/bin:/bin"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [PYTHON, "-c", OWNER, installation.prefix], env=env, cwd="/", **user, **pipes
    ) as owner:
        assert owner.stdout.readline() == "0.21875\n"
        folder, *pids = owner.stdout.readline().split()
        owner.kill()
    assert len(pids) >= 3
    wait_for(lambda: not alive(pids) and not Path(folder).exists())


def test_a_layout_that_slurm_refuses_is_an_error_that_says_why(start_cluster):
    with pytest.raises(SetupError, match=r"(?i)gres"):
        start_cluster(layouts=[Layout("gpu:4,shard:8", ("Name=gpu File=/dev/nvidia0", "Name=shard Count=8"))])


def test_a_wait_for_the_job_before_is_all_that_tests_do_not_see_of_stderr(start_cluster, public_path):
    epilog, go = public_path / "epilog", public_path / "go"
    epilog.write_text(f"#!/bin/sh\nuntil rm {go}; do sleep 0.02; done\n")
    epilog.chmod(0o755)
    cluster = start_cluster(plugin=False, slurm_conf={"Epilog": str(epilog)})
    failing = ("srun", "--exclusive", "sh", "-c", "exit 3")
    at_once = cluster.run(*failing)
    assert "srun: error: n1: task 0: Exited with exit code 3\n" in at_once.stderr

    with ThreadPoolExecutor() as pool:
        queued = pool.submit(cluster.run, *failing)
        wait_for(lambda: cluster.run("squeue", "-h", "-t", "PD").stdout)
        go.touch()
    assert queued.result().stderr == at_once.stderr


def test_a_sandbox_that_has_not_yet_started_keeps_its_ports_from_the_next(installation, mocker):
    mocker.patch("random.SystemRandom.sample", return_value=free_ports(50))
    first, second = Cluster(installation), Cluster(installation)
    with first, second:
        assert [each.run("srun", "true").returncode for each in (first, second)] == [0, 0]
