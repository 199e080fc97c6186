"""A job that can get no ledger is a fault, since its processes could pass the budget together."""

import contextlib
import itertools
import subprocess

import pytest

from shardguard.state import launches, ledger
from tests.cluster.shorthand import NOTICE, ONE, said
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import MIB, SimulatedGpus

pytestmark = pytest.mark.root
SHARD = "--gres=shard:1"
each_lack = pytest.mark.parametrize("lack", ["blocks", "inodes"])


@pytest.fixture(scope="module")
def node(start_module_cluster, public_module_path):
    return start_module_cluster(gpus=SimulatedGpus(public_module_path / "gpus", [16384]))


@contextlib.contextmanager
def mounted(cluster, kind, options):
    """A new filesystem as state_dir, once the agent has moved in."""
    if subprocess.run(["mount", "-t", kind, "-o", f"mode=755,{options}", kind, cluster.state_dir]).returncode:
        pytest.skip(f"cannot mount a {kind} here")
    try:
        cluster.configure("")
        cluster.gpus.reset_peaks()
        counters = cluster.state_dir / "n1/launches"
        wait_for(lambda: counters.exists() and counters.stat().st_size)
        yield cluster
        cluster.wait_until_empty()
        assert cluster.drained() == []
    finally:
        subprocess.run(["umount", "--lazy", cluster.state_dir], check=True)


@pytest.fixture
def cluster(node):
    with mounted(node, "tmpfs", "size=1m,nr_inodes=64"):
        yield node


def fill(cluster, lack):
    with pytest.raises(OSError, match="No space left"):
        for number in itertools.count():
            (cluster.state_dir / f"filler{number}").write_bytes(bytes(2 * MIB if lack == "blocks" else 0))


def launch(cluster, *arguments):
    """The result has the step's `logged` lines, and the outcomes that it was `counted` under."""
    lines, before = len(cluster.logged()), cluster.launches()
    result = cluster.run("srun", "--quiet", *arguments)
    result.counted = [name for name in (cluster.launches() - before).elements() if name in launches.OUTCOMES]
    result.logged = cluster.logged()[lines:]
    return result


def two_processes(cluster):
    """A script in which the second starts while the first holds its memory."""
    take = f"{cluster.gpus.take_gpu_memory} --block=4"
    return f"mkfifo end$$; {take} --hold 2500 <end$$ | {{ exec 3>end$$; head -2; {take} </dev/null; }}"


def check(cluster, *flags):
    result = cluster.run("shardguard", "check", *flags, user="root")
    return result.returncode, " ".join(result.stdout.split())


@each_lack
def test_the_task_runs_with_its_own_caps_and_everyone_is_told_once(cluster, lack):
    cluster.configure("quiet=yes")
    fill(cluster, lack)
    run = launch(cluster, SHARD, "-n2", "--shardguard=procs=1", "printenv", "PYTORCH_ALLOC_CONF")
    assert (run.returncode, run.stdout.split()) == (0, [f"per_process_memory_fraction:{ONE}"] * 2)
    (told,) = said(run.stderr)
    assert told.endswith(
        f"error: cannot make the job's ledger in {cluster.state_dir}: No space left on device; "
        "each process is capped by itself"
    )
    assert run.logged[-2].endswith(" ledger=none") and f"shardguard: {run.logged[-1]}" == told
    assert run.counted == ["uncapped_after_fault"]
    cluster.run("srun", SHARD, cluster.gpus.take_gpu_memory, "--block=4")
    assert 4000 * MIB < cluster.gpus.peak() <= 4096 * MIB


@each_lack
def test_under_on_error_fail_the_task_does_not_start(cluster, lack):
    cluster.configure("on_error=fail")
    fill(cluster, lack)
    run = launch(cluster, SHARD, "-n2", "echo", "started")
    assert (run.returncode, run.stdout, run.counted) == (1, "", ["failed_after_fault"])
    (told,) = said(run.stderr)
    assert told.endswith("No space left on device; the task fails (on_error=fail)")
    assert f"shardguard: {run.logged[-1]}" == told


@each_lack
def test_a_job_that_needs_no_ledger_is_not_failed(cluster, lack):
    fill(cluster, lack)
    for settings, flags, outcome in (
        ("", [SHARD, "--shardguard=off"], "opted_out"),
        (f"exempt_users={cluster.user}", [SHARD], "exempt_user"),
        ("mode=report", [SHARD], "report_mode"),
        ("", ["--gres=shard:4"], "whole_gpu"),
        ("", [SHARD, "--shardguard=layers=env+python"], "capped"),
        ("layers=env,python", [SHARD], "capped"),
    ):
        cluster.configure(f"on_error=fail {settings}")
        run = launch(cluster, *flags, "true")
        assert (run.returncode, run.counted) == (0, [outcome]) and "error" not in run.stderr, run.stderr


@pytest.mark.parametrize(("lack", "cause"), [("blocks", "is full"), ("inodes", "has no free inodes")])
def test_check_fails_until_there_is_room_again(cluster, lack, cause):
    assert check(cluster, "--health") == (0, "")
    fill(cluster, lack)
    for flags in (["--health"], []):
        status, printed = check(cluster, *flags)
        assert status == 1 and f"{cause}, so new jobs get no ledger" in printed
    for settings in ("layers=env,python", "mode=report"):
        cluster.configure(settings)
        assert check(cluster, "--health") == (0, "")
    cluster.configure("on_error=fail")
    for path in cluster.state_dir.glob("filler*"):
        path.unlink()
    assert check(cluster, "--health") == (0, "")
    assert said(cluster.srun(SHARD).stderr) == [NOTICE]


@each_lack
def test_a_job_that_started_before_it_filled_keeps_one_budget(cluster, lack):
    cluster.configure("on_error=fail")
    job = cluster.hold(SHARD)
    wait_for(lambda: any(f"job={job} step=batch" in line for line in cluster.logged()))
    fill(cluster, lack)
    run = launch(cluster, f"--jobid={job}", "--overlap", "sh", "-c", two_processes(cluster))
    cluster.cancel(job)
    assert run.counted == ["capped"] and "ledger" not in run.stderr
    assert 4000 * MIB < cluster.gpus.peak() <= 4096 * MIB


def test_a_filesystem_without_fallocate_still_serves(node):
    with mounted(node, "ramfs", "rw") as cluster:
        cluster.configure("on_error=fail")
        assert check(cluster, "--health") == (0, "")
        assert launch(cluster, SHARD, "sh", "-c", two_processes(cluster)).counted == ["capped"]
        assert 4000 * MIB < cluster.gpus.peak() <= 4096 * MIB


def test_the_users_limit_on_file_sizes_does_not_stop_root_from_reserving(cluster):
    cluster.configure("on_error=fail")
    run = cluster.run("sh", "-c", f"ulimit -f 100; srun {SHARD} sh -c 'stat -c %s,%b $SHARDGUARD_LEDGER'")
    assert run.stdout == f"0,{ledger.SIZE // 512}\n", run.stderr
