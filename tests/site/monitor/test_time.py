"""Each job's use of a simulated card's time, as a test has NVML report it."""

import os

import pytest

from tests.commands.running import report, rows, shardguard
from tests.helpers.clusters import wait_for
from tests.site.monitor.actors import Holder


@pytest.fixture
def timed(gpus):
    yield gpus
    gpus.set_busy(None)


def busy(cluster):
    found = report(cluster, "status", user="root")["gpus"]
    return {job["id"]: job["busy_fraction"] for gpu in found for job in gpu["jobs"]}


def test_status_and_the_metrics_show_each_jobs_time_beside_its_share(cluster, timed, watch):
    greedy, idle = Holder(cluster, 100, "--gres=shard:1"), Holder(cluster, 100, "--gres=shard:2")
    second = Holder(cluster, 100, f"--jobid={greedy.id}", "--overlap", "--gres=shard:1")
    whole = Holder(cluster, 100, "--gres=gpu:1")
    service = watch(cluster)
    assert set(busy(cluster).values()) == {None} and "time" not in shardguard(cluster, "status").stdout
    assert not any(key[0] == "job_busy_ratio" for key in service.metrics())

    with timed.pretend(os.getpid(), 100):  # of no job
        timed.set_busy({greedy.pid: 40, second.pid: 22, os.getpid(): 30})
        assert busy(cluster) == {greedy.id: 0.62, idle.id: 0, whole.id: 0}
    lines = {line.split()[0]: line for line in rows(shardguard(cluster, "status").stdout) if " time " in line}
    assert lines[str(greedy.id)].endswith("% time 62% (share 25%)")
    assert lines[str(idle.id)].endswith("% time 0% (share 50%)")
    assert lines[str(whole.id)].endswith("time 0%")
    assert "time 62% (share 25%)" in shardguard(cluster, "status", str(greedy.id)).stdout

    metrics = service.after_polls(2)
    labels = "0", str(greedy.id), cluster.user
    assert (metrics[("job_busy_ratio", *labels)], metrics[("job_share_ratio", *labels)]) == (0.62, 0.25)


def test_an_impossible_figure_is_left_out(cluster, timed):
    job = Holder(cluster, 100, "--gres=shard:1")
    timed.set_busy({job.pid: 2**32 - 1})
    assert busy(cluster) == {job.id: None}


def test_the_agents_readings_do_not_pay_for_it(cluster, timed):
    before, job = timed.time_queries, Holder(cluster, 100, "--gres=shard:1")
    wait_for((cluster.state_dir / f"n1/jobs/{job.id}/readings").exists)
    assert timed.time_queries == before
    busy(cluster)
    assert timed.time_queries > before
