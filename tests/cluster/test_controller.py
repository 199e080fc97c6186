"""Root's requests to the controller about one job."""

import pytest

from shardguard.errors import SlurmError
from shardguard.node.controller import Controller
from tests.clusters import wait_for


@pytest.fixture
def controller(cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", cluster.environment()["SLURM_CONF"])
    return Controller(cluster.installation, "n1", 10)


def running(cluster, field):
    lines = cluster.run("squeue", "-h", "-r", "-t", "R", "-O", f"JobID,{field}", user="root").stdout
    return {int(line.split()[0]): line.split()[1] for line in lines.splitlines()}


@pytest.mark.parametrize("parts", [["--array=0-1"], [":", "--gres=shard:1"]], ids=["array", "heterogeneous"])
def test_an_admin_comment_reaches_one_part_of_a_job_alone(cluster, controller, parts):
    submit = ["sbatch", "--parsable", "--wrap", "sleep 600", "--gres=shard:1", *parts]
    first = int(cluster.run(*submit).stdout)
    wait_for(lambda: len(running(cluster, "admin_comment")) == 2)
    controller.set_admin_comment(first, "over")
    comments = running(cluster, "admin_comment")
    assert [job for job, comment in comments.items() if comment == "over"] == [first]
    with pytest.raises(SlurmError, match="cannot set the AdminComment of job 999999: Invalid job id"):
        controller.set_admin_comment(999999, "over")


def test_a_record_tells_a_suspended_job(cluster, controller):
    job = cluster.hold("--gres=shard:1")
    assert not controller.job(int(job)).suspended
    cluster.run("scontrol", "suspend", job, user="root")
    assert controller.job(int(job)).suspended
