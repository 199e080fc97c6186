"""`usage` and `explain` on jobs that have a note. Slurm samples them too, and gets some of them wrong."""

import time
from pathlib import Path

import pytest

from tests.commands.running import MIB, report, rows, shardguard
from tests.helpers.clusters import OTHER_USER, parse_env, wait_for
from tests.site.accounting.cluster import AccountingCluster, hold
from tests.site.accounting.workload import a100, release, step

# Slurm may signal `sleep` before its shell, which then goes on for a moment.
REQUEUED = """
    if [ -z "$SLURM_RESTART_COUNT" ]; then {}; scontrol requeue $SLURM_JOB_ID; sleep 30; exit; fi
    take-gpu-memory 1000
"""
SHRUNK = f"""
    {step("$((1000 + 13000 * SLURM_PROCID))")}
    scontrol update job=$SLURM_JOB_ID nodelist=$SLURMD_NODENAME
    {hold(1000, 2)}
"""
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1")
JOBS = {
    "requeued": (REQUEUED.format("take-gpu-memory 14000"), a100(6)),
    "refused_first": (REQUEUED.format("take-gpu-memory --block 7000 7000"), a100(1)),
    "refused": ("take-gpu-memory --block 12000 12000", a100(1)),
    "too_large": ("take-gpu-memory --block 20000 20000", "--gres=shard:t4:1"),
    "array": ("take-gpu-memory --block 9000 $((1000 + 8000 * SLURM_ARRAY_TASK_ID))", a100(1), "--array=0-1"),
    "shrunk": (SHRUNK, a100(6), *TWO_NODES),
    "two_nodes": (step("$((2000 + 3000 * SLURM_PROCID))"), a100(4), *TWO_NODES),
    "daemon": (f"({hold(11500, 3)} &); {hold(500, 6)}", a100(7)),
    "spike": (f"take-gpu-memory 9000; {hold(500)}", a100(6)),
    "idle": ("sleep 5", a100(2)),
    "idle_whole": ("sleep 5", "--gres=gpu:t4:1"),
    "busy": (hold(2000), "--gres=gpu:t4:1"),
    "spare": (hold(3000), a100(3)),
}


@pytest.fixture(scope="module")
def cluster(installation):
    with AccountingCluster(installation, dbd_conf={"MaxQueryTimeRange": "1-00:00:00"}) as cluster:
        ids = {name: cluster.submit(script, f"-J{name}", *flags) for name, (script, *flags) in JOBS.items()}
        ids["graphics"] = cluster.submit("echo $$ >pid; until [ -e go ]; do sleep 1; done", a100(2), "-wn2")
        pid = wait_for(lambda: (cluster.work / "pid").exists() and (cluster.work / "pid").read_text(), 120)
        card = int(parse_env(Path(f"/proc/{int(pid)}/environ").read_text())["CUDA_VISIBLE_DEVICES"])
        with cluster.machines["n2"].pretend(int(pid), 6000, card, ("compute", "graphics")):
            time.sleep(11)  # for two of the agent's readings
        (cluster.work / "go").touch()
        release(cluster, ids["requeued"], ids["refused_first"])
        cluster.wait_until_recorded()
        wait_for(
            lambda: time.sleep(1) or "note_due" not in report(cluster, "usage", "--since=1h")["no_advice"], 90
        )
        cluster.ids = ids
        yield cluster


def said(cluster, job):
    runs = report(cluster, "usage", cluster.ids.get(job, job), user="root")["runs"]
    return [
        (run["peak_bytes"] and run["peak_bytes"] // MIB, run["would_do_gres"] or run["no_advice"])
        for run in runs
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("spare", [(3000, "shard:a100:1")]),
        ("spike", [(9000, "shard:a100:3")]),
        ("daemon", [(12000, "shard:a100:6")]),
        ("two_nodes", [(5000, "shard:a100:2")]),
        ("requeued", [(14000, "ended_early"), (1000, "shard:a100:4")]),
        ("refused_first", [(0, "ran_into_cap"), (1000, "earlier_run")]),
        ("shrunk", [(14000, "ended_early"), (14000, "shard:a100:4")]),
        ("idle", [(0, "idle")]),
        ("idle_whole", [(0, "idle")]),
    ],
)
def test_the_peak_is_the_true_one_and_the_advice_holds_for_all_runs(cluster, name, expected):
    assert said(cluster, name) == expected


def test_a_process_that_slurm_counts_twice_counts_once(cluster):
    sampled = cluster.run(
        "sacct", "-j", cluster.ids["graphics"], "-nP", "--noconvert", "-o", "TRESUsageInMax"
    )
    assert f"gres/gpumem={12000 * MIB}" in sampled.stdout
    assert said(cluster, "graphics")[0][0] == 6000


@pytest.mark.parametrize("command", ["usage", "explain"])
def test_a_refused_job_is_told_its_need_and_a_tool_gets_the_request_to_retry_with(cluster, command):
    lines = rows(shardguard(cluster, command, cluster.ids["refused"]).stdout)
    assert "refused it ran into its cap, and needed a budget of at least 11.71 GiB" in lines
    assert "ask for at least --gres=shard:a100:3" in lines
    names = ("refused", "array", "too_large", "spare", "refused_first")
    answers = [report(cluster, command, cluster.ids[name]) for name in names]
    retries = [(True, "shard:a100:3"), (True, "shard:a100:2"), (True, None), (False, None), (False, None)]
    assert [(answer["ran_into_cap"], answer["at_least_gres"]) for answer in answers] == retries
    assert "ask for a larger GPU" in rows(shardguard(cluster, command, cluster.ids["too_large"]).stdout)


@pytest.mark.parametrize("since", ["1h", "3d"])
def test_the_report_names_who_was_stopped_and_who_was_idle_within_a_users_query_range(cluster, since):
    largest = report(cluster, "usage", f"--since={since}")["largest"]
    assert sorted(run["name"] for run in largest["ran_into_cap"]) == [
        "array",
        "refused",
        "refused_first",
        "too_large",
    ]
    assert sorted(run["name"] for run in largest["idle"]) == ["idle", "idle_whole"]
    assert [run["would_do_shards"] for run in largest["spare_shards"] if run["name"] == "requeued"] == [4]


def change(cluster, table, job, assignment):
    index = f"(select job_db_inx from (select * from sandbox_job_table) t where id_job = {job})"
    cluster.sql(f"update sandbox_{table}_table set {assignment} where job_db_inx in {index}")


def test_a_whole_gpu_job_that_kept_its_card_busy_has_no_hours_to_free(cluster):
    """The simulated card computes nothing, so its utilization is put into the database."""
    assert report(cluster, "usage", "--since=1h")["total"]["fit_shards_jobs"] == 1
    tres = cluster.sql("select id from tres_table where name = 'gpuutil'").strip()
    busy = f"tres_usage_in_tot = replace(tres_usage_in_tot, ',{tres}=0', ',{tres}=95')"
    change(cluster, "step", cluster.ids["busy"], busy)
    assert said(cluster, "busy") == [(2000, "busy")]
    assert report(cluster, "usage", "--since=1h")["total"]["fit_shards_gpu_hours"] == 0


def test_a_login_node_needs_no_size_of_the_card(cluster):
    draft = cluster.work / "login.conf"
    draft.write_text("optional spank_shardguard.so state_dir=/dev/null/state\n")
    (run,) = report(cluster, "usage", cluster.ids["spare"], "--plugstack", draft)["runs"]
    assert (run["budget_bytes"], run["would_do_gres"]) == (15360 * MIB, "shard:a100:1")


def test_a_job_that_is_asked_about_as_it_ends_is_waited_for(cluster):
    script = "echo $SLURM_JOB_ID; exec take-gpu-memory --block 6000 6000"
    job = cluster.run("srun", a100(1), "sh", "-c", script, user=OTHER_USER).stdout.split()[0]
    assert report(cluster, "usage", job, user=OTHER_USER)["at_least_gres"] == "shard:a100:2"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (" v=1", " later=key v=1", (9000, "shard:a100:3")),
        ("doubts=none", "doubts=later_doubt", (9000, "partly_read")),
        (" v=1", " v=2", (500, "no_note")),
        (" peak=", " peak=-", (500, "no_note")),
        ("job=", "job=9", (500, "no_note")),
        ("total=8", "total=0", (9000, "unknown_gpu")),
        ("shardguard: ", "another tool: ", (500, "shard:a100:1")),
    ],
)
def test_a_note_that_is_damaged_or_of_a_later_release_gives_no_wrong_advice(cluster, old, new, expected):
    job, draft = cluster.ids["spike"], cluster.work / "without_notes.conf"
    draft.write_text((cluster.etc / "plugstack.conf").read_text().strip() + " note=no\n")
    note = cluster.sql(f"select system_comment from sandbox_job_table where id_job = {job}").strip()
    assert old in note
    try:
        change(cluster, "job", job, f"system_comment = '{note.replace(old, new)}'")
        (run,) = report(cluster, "usage", job, "--plugstack", draft)["runs"]
    finally:
        change(cluster, "job", job, f"system_comment = '{note}'")
    assert (run["peak_bytes"] // MIB, run["would_do_gres"] or run["no_advice"]) == expected


def test_an_older_array_with_the_same_id_is_left_out(cluster):
    """As after the ids have wrapped, or the controller has lost its state. One is the same user's."""
    flags, present = (a100(7), "-Jspare", "--array=0-1"), cluster.ids["spare"]
    arrays = [cluster.submit("take-gpu-memory 30000", *flags, user=user) for user in ("nobody", OTHER_USER)]
    cluster.wait_until_recorded()
    for days, old in enumerate(arrays, 40):
        keys = ("submit", "eligible", "start", "end")
        times = ", ".join(f"time_{key} = time_{key} - {days} * 86400" for key in keys)
        ids = f"id_job = if(id_job = {old}, {present}, id_job), id_array_job = {present}"
        cluster.sql(f"update sandbox_job_table set {times}, {ids} where id_array_job = {old}")
    assert cluster.run("sacct", "-aDX", "-j", present, user="root").stdout.count(f"{present}_1") == 2
    assert said(cluster, "spare") == [(3000, "shard:a100:1")]
