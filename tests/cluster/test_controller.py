"""Root's requests to the controller about one job."""

import pytest

from shardguard.errors import SlurmError
from shardguard.slurm.controller import Controller
from tests.helpers.clusters import TWO_A100, wait_for


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    return start_module_cluster(layouts=[TWO_A100] * 2)  # Slurm gives each part of a job its own node


@pytest.fixture
def controller(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.environment()["SLURM_CONF"])
    return Controller(cluster.installation, "n1", 10)


def running(cluster, field):
    lines = cluster.run("squeue", "-h", "-r", "-t", "R", "-O", f"JobID,{field}", user="root").stdout
    return {int(line.split()[0]): line.split()[1] for line in lines.splitlines()}


PARTS = {"array": "#SBATCH --array=0-1", "heterogeneous": "#SBATCH hetjob\n#SBATCH --gres=shard:1"}


@pytest.mark.parametrize("kind", PARTS)
def test_an_admin_comment_reaches_one_part_of_a_job_alone(cluster, controller, kind):
    (cluster.work / "parts.sh").write_text(f"#!/bin/sh\n#SBATCH --gres=shard:1\n{PARTS[kind]}\nsleep 600\n")
    first = int(cluster.run("sbatch", "--parsable", "parts.sh").stdout)
    wait_for(lambda: len(running(cluster, "admin_comment")) == 2)
    controller.ask(lambda api: api.set_admin_comment(first, "over"))
    comments = running(cluster, "admin_comment")
    assert [job for job, comment in comments.items() if comment == "over"] == [first]
    with pytest.raises(SlurmError, match="cannot set the AdminComment of job 999999: Invalid job id"):
        controller.ask(lambda api: api.set_admin_comment(999999, "over"))


def test_a_record_tells_a_suspended_job(cluster, controller):
    job = cluster.hold("--gres=shard:1", "-wn1")
    assert not controller.ask(lambda api: api.job(int(job))).suspended
    cluster.run("scontrol", "suspend", job, user="root")
    assert controller.ask(lambda api: api.job(int(job))).suspended
