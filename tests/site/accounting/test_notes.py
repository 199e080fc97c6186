"""Each job's account in its SystemComment, in a real slurmdbd, on simulated GPUs of 16 GiB with 4 shards."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from shardguard.agent import notes
from shardguard.errors import SlurmError
from shardguard.plan import MIB
from shardguard.slurm import sacct
from shardguard.state import account
from tests.helpers.clusters import wait_for
from tests.site.accounting.cluster import AccountingCluster
from tests.unit.test_usage import line as sacct_line

REFUSED = "take-gpu-memory 5000"


@pytest.fixture(scope="module")
def cluster(installation):
    with AccountingCluster(installation, nodes=[[("a100", 4, 16384)] * 2] * 2) as started:
        yield started


def listed(cluster, job, field):
    """For each run of exactly that job."""
    flags = ["--allusers", "-DXnP", f"--jobs={job}", f"--format=JobID,{field}"]
    rows = [row.split("|") for row in cluster.run("sacct", *flags, user="root").stdout.splitlines()]
    return [value for name, value in rows if name == job]


def noted(cluster, job, count=1):
    def find():
        found = [line for note in listed(cluster, job, "SystemComment") for line in account.in_note(note)]
        own = listed(cluster, job, "JobIDRaw")  # as readers do: on 22.05 a row can have a sibling's line too
        found = [line for line in found if str(line.job) in own]
        return len(found) >= count and found

    return wait_for(find, timeout=90)


def wait_until_none_waits(cluster):
    wait_for(lambda: not any(cluster.state_dir.glob("*/recent/[0-9]*.[0-9]*")), 90)


def start(cluster, script, *flags):
    """Gives the id once the script has run; the job then waits."""
    job = cluster.submit(f"{script}; touch ran-$SLURM_JOB_ID; exec sleep 600", "--gres=shard:1", *flags)
    wait_for((cluster.work / f"ran-{job}").exists)
    return job


def test_each_kind_of_job_gets_its_own_note_and_no_other_text_is_touched(cluster):
    one = "--gres=shard:1"
    array = cluster.submit("take-gpu-memory $((SLURM_ARRAY_TASK_ID * 2500))", one, "--array=1-3")
    idle = cluster.submit("true", one)
    spread = cluster.submit("srun sh -c 'take-gpu-memory $((SLURM_NODEID * 5000 + 100))'", one, "-N2")
    steps = "echo $SLURM_JOB_ID; srun take-gpu-memory 3000 >&2; srun take-gpu-memory 100 >&2"
    allocated = cluster.run("salloc", one, "sh", "-c", steps).stdout.strip()
    cancelled, taken = start(cluster, REFUSED), start(cluster, "true")
    wait_for(lambda: listed(cluster, taken, "State"))
    cluster.sacctmgr("modify", "job", "where", f"JobID={taken}", "set", "SystemComment=another tool")
    cluster.run("scontrol", "update", f"JobId={cancelled}", "AdminComment=jobstats", user="root")
    cluster.cancel(cancelled, taken)

    tasks = [noted(cluster, f"{array}_{task}") for task in (1, 2, 3)]
    assert [(task.refused, task.stopped) for [task] in tasks] == [(False, False), (True, True), (True, True)]
    assert tasks[0][0].need == 0 and tasks[1][0].need > 4096 * MIB
    assert [line.used for line in noted(cluster, idle)] == ["no"]
    assert {line.node: line.refused for line in noted(cluster, spread, 2)} == {"n1": False, "n2": True}
    assert [(line.peak >= 3000 * MIB, line.is_whole) for line in noted(cluster, allocated)] == [(True, True)]
    assert [(line.refused, line.end) for line in noted(cluster, cancelled)] == [(True, "killed")]
    wait_until_none_waits(cluster)
    assert listed(cluster, cancelled, "AdminComment") == ["jobstats"]
    assert listed(cluster, taken, "SystemComment") == ["another tool"]
    assert len(noted(cluster, spread)) == 2
    assert all(noted(cluster, f"{array}_{task}") for task in (1, 2, 3))


def test_each_component_of_a_heterogeneous_job_has_its_own(cluster):
    script = "echo $SLURM_JOB_ID; take-gpu-memory 5000 >&2; true"
    parts = ["-w", "n1", "--gres=shard:1", ":", "-w", "n2", "--gres=shard:2"]
    job = min(cluster.run("srun", *parts, "sh", "-c", script).stdout.split(), key=int)
    assert [[line.refused for line in noted(cluster, f"{job}+{part}")] for part in (0, 1)] == [
        [True],
        [False],
    ]


def test_each_run_of_a_requeued_job_has_a_line(cluster):
    job = start(cluster, f'[ -z "$SLURM_RESTART_COUNT" ] || exec take-gpu-memory 100; {REFUSED}')
    cluster.run("scontrol", "requeue", job, user="root")
    wait_for(lambda: cluster.run("squeue", "-h", "-j", job, "-o", "%t").stdout.strip() == "PD")
    # slurmd refuses a credential from the second in which it revoked the first run's.
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+2", user="root")
    first, second = sorted(noted(cluster, job, 2), key=lambda line: line.start)
    assert [(run.refused, run.end) for run in (first, second)] == [(True, "killed"), (False, "completed")]


def test_a_silent_slurmdbd_holds_up_no_job_and_the_note_follows(cluster):
    os.kill(cluster.pid("slurmdbd"), signal.SIGSTOP)
    try:
        script = "echo $SLURM_JOB_ID; take-gpu-memory 100 >&2"
        job = cluster.run("srun", "--gres=shard:3", "sh", "-c", script).stdout.strip()
        wait_for(lambda: cluster.named("sacct"))
        assert "1 shard would do" in cluster.run("srun", "--gres=shard:3", "sh", "-c", script).stderr
    finally:
        os.kill(cluster.pid("slurmdbd"), signal.SIGCONT)
    assert [line.is_whole for line in noted(cluster, job)] == [True]


def test_a_slurmdbd_that_refuses_gets_ever_fewer_requests_however_many_jobs_end(tmp_path, monkeypatch):
    """An hour on a simulated clock, in which a job ends every 10 s."""
    tries, clock = tmp_path / "tries", SimpleNamespace(monotonic=lambda: second)

    def refuse(*command, **options):
        with tries.open("a") as file:
            file.write("x")
        raise SlurmError("Connection refused")

    monkeypatch.setattr(notes, "time", clock)
    monkeypatch.setattr(notes.command, "run", refuse)
    (tmp_path / "recent").mkdir()
    second, said = 0, set()
    agent = notes.Notes(lambda topic, problem: said.add(problem))
    for second in range(3600):
        (tmp_path / f"recent/{second // 10}.1").write_text(account.Account(job=second // 10).encode())
        agent.tend(str(tmp_path))
        if agent._helper.answers:
            wait_for(agent._helper.has_ended)
    assert 12 <= len(tries.read_text()) <= 20 and said == {"Connection refused"}


def test_a_step_that_ends_while_sacct_runs_is_in_the_note(tmp_path, monkeypatch):
    waiting, written = tmp_path / "recent/7.1000", []

    def jobs(*selection):
        waiting.write_text(account.Account(job=7, start=1000, peak=7000 * MIB).encode())
        return sacct.parse([sacct_line()], "\0")

    def sacctmgr(*words):
        written.extend(account.in_note(words[-1].partition("=")[2]))

    waiting.parent.mkdir()
    waiting.write_text(account.Account(job=7, start=1000, peak=500 * MIB).encode())
    monkeypatch.setattr(sacct, "jobs", jobs)
    monkeypatch.setattr(notes.command, "run", sacctmgr)
    notes._round(str(tmp_path), [(7, 1000)])
    assert ([line.peak // MIB for line in written], waiting.exists()) == ([7000], False)


def test_a_task_that_still_has_its_arrays_name_waits_and_another_tasks_line_is_not_its_own(monkeypatch):
    written, task = [], account.Account(job=5, start=100)
    monkeypatch.setattr(notes.command, "run", lambda *words: written.append(words[-3]))
    fields = {"JobID": "5_[0-1]", "JobIDRaw": 5, "State": "FAILED", "Start": 100, "End": 100}
    text = sacct_line(**fields, SystemComment=account.NOTE + task.changed(job=6).encode())
    (row,) = sacct.parse([text], "\0")
    rows = [row._replace(id="5_1")]
    assert not notes._note(task, [row]) and not notes._note(task, rows)
    assert notes._note(task, rows)  # the next round has found its line in its own row
    assert written == ["JobID=5_1"]


@pytest.mark.parametrize(("age", "is_given_up"), [(5, False), (notes.SETTLED + 5, True)])
def test_a_bare_id_with_tasks_under_it_is_waited_for_until_its_row_has_settled(monkeypatch, age, is_given_up):
    written, start = [], int(time.time()) - age
    monkeypatch.setattr(notes.command, "run", lambda *words, **options: written.append(words))
    own, other = sacct_line(Start=start, End=start), sacct_line(JobID="7_0", JobIDRaw=8)
    rows = list(sacct.parse([own, other], "\0"))
    assert (notes._note(account.Account(job=7, start=start), rows), written) == (is_given_up, [])


def test_a_site_can_do_without_notes(cluster):
    cluster.configure("note=no")
    try:
        job = cluster.submit("true", "--gres=shard:1", "-w", "n1")
        wait_for(lambda: listed(cluster, job, "State") == ["COMPLETED"])
        cluster.sbatch("sleep 4", "--gres=shard:1")
        assert listed(cluster, job, "SystemComment") == [""]
    finally:
        cluster.configure("")
    assert noted(cluster, job)
