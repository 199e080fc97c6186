"""`shardguard usage JOBID` on the workload, from Slurm's accounting and from Prometheus."""

import pytest

from tests.commands.running import MIB, report, rows, shardguard
from tests.helpers.clusters import OTHER_USER
from tests.helpers.quick import slow
from tests.site.accounting.cluster import hold
from tests.site.accounting.workload import HOSTILE, HOSTILE_SHOWN, step


@pytest.fixture(params=["sacct", "prometheus"])
def source(request, history):
    return ["--prometheus", history.prometheus.url] if request.param == "prometheus" else []


def said(run):
    return (
        run["peak_bytes"] and run["peak_bytes"] // MIB,
        run["verdict"],
        run["would_do_gres"] or run["no_advice"],
    )


def runs(history, name, *flags):
    return list(map(said, report(history, "usage", history.ids[name], *flags, user="root")["runs"]))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("spare", [(3000, "spare", "shard:a100:1")]),
        ("over", [(9000, "over", "shard:a100:3")]),
        ("whole", [(3000, "spare", "shard:a100:1")]),
        ("two_nodes", [(5000, "spare", "shard:a100:2")]),
        ("many_steps", [(2500, "spare", "shard:a100:1")]),
        ("requeued", [(6000, "over", "ended_early"), (2000, "fits", "shard:a100:2")]),
        ("heterogeneous", [(700, "spare", "shard:a100:1"), (5000, "over", "shard:t4:2")]),
        ("fills", [(30720, "fits", "fills")]),
        ("failed", [(1000, "fits", "ended_early")]),
        ("unread", [(None, "unknown", "no_reading")]),
    ],
)
def test_each_run_has_its_peak_and_the_request_that_would_have_done(history, source, name, expected):
    assert runs(history, name, *source) == expected


def test_slurm_has_only_the_sum_over_gpus_and_prometheus_has_each(history):
    assert runs(history, "two_gpus") == [(1000, "fits", "several_gpus")]
    assert runs(history, "two_gpus", "--prometheus", history.prometheus.url) == [
        (2000, "fits", "several_gpus")
    ]


def test_a_task_over_its_part_counts_though_the_job_is_within_its_budget(history):
    assert runs(history, "uneven") == [(4000, "over", "shard:a100:2")]
    assert "a task or step was over its part" in shardguard(history, "usage", history.ids["uneven"]).stdout


def test_a_user_reads_the_peak_the_budget_and_the_request(history):
    job = history.ids["spare"]
    lines = rows(
        shardguard(history, "usage", job, env={"SLURM_TIME_FORMAT": "relative", "TZ": "XYZ-9"}).stdout
    )
    assert lines[0] == f"Job {job} (spare) of nobody"
    assert lines[2:6] == [
        "had 3/8 a100",
        "budget 15 GiB",
        "peak 2.92 GiB, 19% of the budget",
        "would do --gres=shard:a100:1",
    ]
    assert lines[7].startswith("Peaks are sampled every 1 s, from Slurm's accounting")


def test_an_array_has_its_median_its_largest_and_the_tasks_close_to_their_cap(history, source):
    job = history.ids["array"]
    array = report(history, "usage", job, *source)["array"]
    assert (array["tasks"], array["median_bytes"], array["largest_bytes"]) == (4, 2650 * MIB, 4300 * MIB)
    assert (array["largest_task"], array["close"], array["would_do"]) == (f"{job}_3", [f"{job}_3"], [])


def test_an_array_gets_one_request_and_a_task_or_a_part_can_be_named(history):
    lines = rows(shardguard(history, "usage", history.ids["small_array"]).stdout)
    assert "would do --gres=shard:t4:1, for 2 of 2 tasks" in lines
    for job, peak in ((f"{history.ids['array']}_1", 2100), (f"{history.ids['heterogeneous']}+1", 5000)):
        (run,) = report(history, "usage", job)["runs"]
        assert (run["job"], run["peak_bytes"]) == (job, peak * MIB)


def test_a_name_stays_text(history):
    assert report(history, "usage", history.ids["whole"])["runs"][0]["name"] == HOSTILE
    assert f"({HOSTILE_SHOWN}) of nobody\n" in shardguard(history, "usage", history.ids["whole"]).stdout


def test_a_job_that_slurm_hides_or_that_had_no_gpu_has_no_record(history, source):
    for job, user in ((history.ids["spare"], OTHER_USER), (history.ids["no_gpu"], None), ("999999", None)):
        error = report(history, "usage", job, *source, user=user, status=3)["error"]
        assert error.startswith(f"you can see no record of job {job} on a GPU")


@slow
def test_the_advised_request_holds_the_job_under_the_driver_layer(accounting_cluster):
    cluster = accounting_cluster
    cluster.configure("layers=env,python,driver,view")
    job = cluster.submit(hold(7000), "--gres=shard:a100:6")
    cluster.wait_until_recorded()
    (run,) = report(cluster, "usage", job)["runs"]
    advised, fewer = (
        cluster.run("srun", f"--gres={gres}", "sh", "-c", "take-gpu-memory 7000")
        for gres in (run["would_do_gres"], f"shard:a100:{run['would_do_shards'] - 1}")
    )
    assert (advised.returncode, fewer.returncode) == (0, 1)


@slow
def test_a_job_of_several_days_counts_once_with_the_peak_of_its_first_day(accounting_cluster):
    """sacct is asked a day at a time, and then leaves out the steps that ended before that day."""
    cluster = accounting_cluster
    job = cluster.submit(f"{step(4000)}; sleep 1; {step(1000)}", "--gres=shard:a100:4", user=OTHER_USER)
    cluster.wait_until_recorded()
    index = cluster.sql(f"select job_db_inx from sandbox_job_table where id_job = {job}").strip()

    def move(table, columns, where=""):
        changes = ", ".join(f"time_{column} = time_{column} - 3 * 86400" for column in columns.split())
        cluster.sql(f"update sandbox_{table}_table set {changes} where job_db_inx = {index} {where}")

    move("job", "submit eligible start")
    move("step", "start end", "and id_step = 0")
    assert said(report(cluster, "usage", job, user="root")["runs"][0])[0] == 4000
    for since in ("1h", "5d"):
        answer = report(cluster, "usage", f"--since={since}", user="root")
        own = [run for run in answer["largest"]["spare_shards"] if run["user"] == OTHER_USER]
        assert list(map(said, own)) == [(4000, "spare", "shard:a100:2")]
