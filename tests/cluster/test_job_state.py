"""What root keeps for a job: the ledger, and the record of the option."""

import contextlib
import os
import signal
import stat

import pytest

from tests.cluster.shorthand import ONE, SRUN
from tests.helpers.clusters import OTHER_USER, wait_for


@pytest.fixture
def jobs(cluster):
    cluster.configure("gpu_memory=16G layers=env,driver quiet=yes")
    return cluster.state_dir / "n1/jobs"


def started(cluster, jobs, *arguments):
    job = cluster.hold("--gres=shard:1", *arguments)
    wait_for(lambda: any(f"job={job} step=batch" in line for line in cluster.logged()))
    return job, jobs / job


def test_a_jobs_steps_share_one_ledger_which_goes_with_the_job(cluster, jobs):
    read = "/bin/sh -c '/bin/cat $SHARDGUARD_LEDGER'"
    script = f"echo kept >$SHARDGUARD_LEDGER; {SRUN} true; {SRUN} --export=NONE {read}"
    assert cluster.sbatch(script, "--gres=shard:1") == "kept\n"
    wait_for(lambda: not list(jobs.iterdir()))


def test_the_option_is_on_record_while_the_step_runs(cluster, jobs):
    job, folder = started(cluster, jobs, "--shardguard=off")
    assert (folder / "batch.option").read_text() == "off\n"
    step = cluster.run(
        "srun", f"--jobid={job}", "--overlap", "--shardguard=procs=2", "cat", folder / "0.option"
    )
    assert step.stdout == "procs=2\n"
    wait_for(lambda: not (folder / "0.option").exists())


def test_the_ledger_goes_after_a_crash_of_slurmstepd(start_cluster):
    cluster = start_cluster("layers=driver")
    _, folder = started(cluster, cluster.state_dir / "n1/jobs")
    assert (folder / "ledger").exists()
    for pid in cluster.named("slurmstepd"):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not folder.exists())


@pytest.mark.root
def test_users_can_write_their_own_ledger_and_nothing_else(cluster, jobs):
    _, folder = started(cluster, jobs, "--shardguard=on")
    assert stat.S_IMODE((folder / "ledger").stat().st_mode) == 0o600
    assert cluster.run("sh", "-c", f"echo x >>{folder}/ledger").returncode == 0
    assert cluster.run("cat", folder / "ledger", user=OTHER_USER).returncode != 0
    for attempt in (
        "rm -f ledger",
        "ln -s /x 7.option",
        "echo off >batch.option",
        "cat lock",
        "mkdir ../999",
    ):
        assert cluster.run("sh", "-c", attempt, cwd=folder).returncode != 0, attempt


@pytest.mark.root
@pytest.mark.parametrize(
    "planted", ["ln -s {target} state", "mkdir state; ln -s {target} state/n1", "mkdir -p state/n1"]
)
def test_root_does_not_write_where_a_user_has_been_first(start_cluster, public_path, planted):
    open_to_all, target = public_path / "open", public_path / "target"
    target.mkdir()
    open_to_all.mkdir()
    open_to_all.chmod(0o1777)
    cluster = start_cluster(plugin=False)
    cluster.run("sh", "-c", planted.format(target=target), cwd=open_to_all)
    cluster.configure(f"state_dir={open_to_all}/state gpu_memory=16G layers=env,driver")
    cluster.stop_daemon("n1")
    cluster.start_daemon("n1")
    env = cluster.srun("--gres=shard:1").env
    assert env["SHARDGUARD_FRACTION"] == ONE
    assert "SHARDGUARD_LEDGER" not in env
    assert [*target.iterdir(), *open_to_all.glob("state/n1/*")] == []
