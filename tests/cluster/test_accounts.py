"""A job's account in slurmd's log, on simulated GPUs of 16 GiB with 4 shards. A context takes 400 MiB."""

import contextlib
import os
import signal

import pytest

from shardguard.plan import MIB
from shardguard.sizing import receipt
from tests.cluster.shorthand import said
from tests.cluster.test_receipts import LINE, SPARE, TAKE, THREE, last_account, receipts, shell, start
from tests.helpers.clusters import ESCAPE, PYTHON, wait_for
from tests.helpers.quick import QUICK

STARTED = "until [ -s first ]; do sleep 0.05; done"
WITHOUT_LIBRARY = f"env {ESCAPE} LD_PRELOAD="
BARE_EXEC = """
import ctypes, os, sys
words = [*map(os.fsencode, sys.argv[1:]), None]
env = (ctypes.c_char_p * 2)(b"LD_LIBRARY_PATH=" + os.environb[b"LD_LIBRARY_PATH"], None)
execve = {"x86_64": 59, "aarch64": 221}[os.uname().machine]
ctypes.CDLL(None).syscall(execve, words[0], (ctypes.c_char_p * len(words))(*words), env)
"""


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster, public_module_path):
    return start(start_module_cluster, public_module_path / "gpus")


@pytest.fixture
def cluster(cluster):
    cluster.configure(LINE)
    for name in ("first", "go", "next"):
        (cluster.work / name).unlink(missing_ok=True)
    return cluster


@contextlib.contextmanager
def without_policy(cluster):
    """A step finds no agent, and then no policy to embed."""
    policy = cluster.installation.policy
    policy.rename(policy.with_suffix(".hidden"))
    try:
        if not cluster.embedded:
            (cluster.state_dir / "n1/agent").unlink()
        yield
    finally:
        policy.with_suffix(".hidden").rename(policy)
    cluster.wait_for_agents()


def submit(cluster, script, *flags):
    """Gives the id and the output's path, once the script has written to the file `first`."""
    job = cluster.run("sbatch", "--parsable", *THREE.split(), *flags, "--wrap", script).stdout.strip()
    wait_for(lambda: (cluster.work / "first").exists() and (cluster.work / "first").read_text())
    return job, cluster.work / f"slurm-{job}.out"


def test_a_batch_job_has_one_line_one_count_and_one_request_at_its_end(cluster):
    lines, ends, requests = len(cluster.accounts()), cluster.ends(), cluster.requests()[0]
    cluster.sbatch(f"for mib in 10 1648 20; do srun {TAKE} $mib; done", *THREE.split())
    assert cluster.requests()[0] - requests == 2, "one as it starts, and one as it ends"
    [account] = cluster.accounts()[lines:]
    assert account.encode() == (
        f"job={account.job} end=completed user={account.user} node=n1 start={account.start} gpus=1 type=a100 "
        "shards=3 total=4 memory=16384M policy=enforced used=yes peak=2048M shared_peak=0M procs=1 "
        "sampled=no refused=no stopped=no need=0M doubts=none v=1"
    )
    assert cluster.ends() - ends == {"ended_within_budget": 1}


@pytest.mark.parametrize(
    ("script", "end", "is_stopped", "need"),
    [
        (f"{TAKE} +1648 7000; exit 1", "failed", True, 9048),
        (f"srun sh -c '{TAKE} 90000 7000; exit 1'; true", "failed", True, 7400),  # the last refusal counts
        (f"{TAKE} 7000 100; exit 1", "failed", False, 7400),  # it got over that, and failed otherwise
        (f"{TAKE} 7000", "completed", False, 7400),
    ],
)
def test_a_refused_job_has_its_need_and_says_whether_that_stopped_it(cluster, script, end, is_stopped, need):
    ends = cluster.ends()
    cluster.sbatch(script, "-w", "n1", "--gres=shard:1")
    account = last_account(cluster)
    assert (account.refused, account.end, account.stopped) == (True, end, is_stopped)
    assert (account.need // MIB, receipt.needed_shards(account)) == (need, -(-need // 4096))
    assert cluster.ends() - ends == {"ended_at_cap": 1}


@pytest.mark.parametrize(
    ("flags", "used", "counter"),
    [("", "no", "ended_idle"), ("--shardguard=off", "unknown", "ended_unmeasured")],
)
def test_only_the_library_proves_that_a_short_job_never_used_its_gpu(cluster, flags, used, counter):
    ends, requests = cluster.ends(), cluster.requests()[0]
    shell(cluster, f"srun {THREE} {flags} true")
    assert (last_account(cluster).used, cluster.ends() - ends) == (used, {counter: 1})
    assert cluster.requests()[0] - requests == 1


# The controller looks at time limits every 30 s.
@pytest.mark.parametrize("how", ["scancel {}", "scontrol update JobId={} EndTime=now+1"][: 1 if QUICK else 2])
def test_a_job_that_traps_sigterm_and_exits_0_gets_no_advice(cluster, how):
    script = f"trap 'exit 0' TERM; {TAKE} 1648; echo >first; sleep 600 & wait"
    job, output = submit(cluster, script, "--time=10")
    assert cluster.run(*how.format(job).split(), user="root").returncode == 0
    assert (last_account(cluster).end, receipts(output.read_text())) == ("killed", [])


@pytest.mark.parametrize("then", ["kill -9 $!; wait", "true"], ids=["is killed", "still runs"])
def test_a_script_that_exits_0_gets_no_advice_if_its_program(cluster, then):
    output = cluster.sbatch(f"{TAKE} 1648 wait=go >first & {STARTED}; {then}", *THREE.split())
    (cluster.work / "go").touch()  # without a cgroup it outlives its job, and could be any later one's
    wait_for(lambda: not cluster.running("wait=go"))
    assert (receipts(output), last_account(cluster).doubts) == ([], {"unfinished"})


def test_a_program_that_ran_briefly_without_the_library_costs_the_advice(cluster):
    output = cluster.sbatch(f"{TAKE} 100; {WITHOUT_LIBRARY} {TAKE} 10000", *THREE.split())
    assert "would do" not in output and last_account(cluster).doubts == {"uncounted"}


def await_readings(cluster, job):
    """Waits until the agent has read the cards three times more."""
    readings = cluster.state_dir / f"n1/jobs/{job}/readings"
    for _ in range(3):
        old = readings.exists() and readings.read_text()
        wait_for(lambda old=old: readings.exists() and readings.read_text() != old)


@pytest.mark.parametrize("launcher", [WITHOUT_LIBRARY, "$LOADER"], ids=["marked", "unmarked"])
def test_the_peak_includes_what_the_library_never_saw(cluster, launcher):
    """A launcher that makes the system call itself leaves no mark, so only the readings tell."""
    (cluster.work / "bare.py").write_text(BARE_EXEC)
    job, output = submit(
        cluster, f"LOADER='{PYTHON} bare.py'; {TAKE} 100; {launcher} {TAKE} +9840 wait=go >first"
    )
    await_readings(cluster, job)
    (cluster.work / "go").touch()
    account = last_account(cluster)
    assert (account.peak // MIB, account.sampled, account.doubts) == (10240, True, {"uncounted"})
    assert receipts(output.read_text()) == [
        "sampled peak 10 of 12 GiB; a program ran without the driver layer"
    ]


@pytest.mark.parametrize("damage", ["head -c 135168 /dev/urandom >", "truncate -s 4096"])
def test_a_damaged_ledger_counts_as_lost_and_blames_no_program(cluster, damage):
    job, output = submit(cluster, f"{TAKE} +1648 wait=go >first; {damage} $SHARDGUARD_LEDGER")
    await_readings(cluster, job)
    (cluster.work / "go").touch()
    account = last_account(cluster)
    assert (account.peak // MIB, account.sampled, account.is_whole) == (2048, True, False)
    assert "lost" in account.doubts and receipts(output.read_text()) == []


def test_in_report_mode_the_readings_alone_make_the_account(cluster):
    cluster.configure("mode=report")
    ends = cluster.ends()
    job, output = submit(cluster, f"{TAKE} +5000 wait=go >first", "--gres=shard:1")
    await_readings(cluster, job)
    (cluster.work / "go").touch()
    account = last_account(cluster)
    assert (account.policy, account.peak // MIB, account.is_whole) == ("report_mode", 5400, True)
    assert (receipts(output.read_text()), cluster.ends() - ends) == ([], {"ended_over_budget": 1})


def test_a_silent_controller_costs_the_advice_and_holds_up_no_end(cluster):
    lines = len(cluster.accounts())
    _, output = submit(cluster, f"{TAKE} 1648 wait=go >first")
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    try:
        (cluster.work / "go").touch()
        [account] = wait_for(lambda: cluster.accounts()[lines:])
    finally:
        os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    cluster.wait_until_empty()
    assert (account.end, account.peak // MIB, receipts(output.read_text())) == ("unknown", 2048, [])


@pytest.mark.parametrize("command", ["sbatch", "salloc"])
def test_a_step_whose_ending_fails_leaves_no_option_and_an_account_that_is_not_whole(cluster, command):
    script = f"""srun --shardguard=procs=1 {TAKE} 7000 wait=go >first
        until [ -e next ]; do sleep 0.05; done
        srun {TAKE} 10"""
    rest = ["--wrap", script] if command == "sbatch" else ["sh", "-c", script]
    client = cluster.popen(command, *THREE.split(), *rest)
    wait_for(lambda: (cluster.work / "first").exists() and (cluster.work / "first").read_text())
    with without_policy(cluster):
        (cluster.work / "go").touch()
        wait_for(lambda: "has no receipt" in cluster.logged()[-1])
    assert not list(cluster.state_dir.glob("n1/jobs/*/0.option"))
    (cluster.work / "next").touch()
    client.communicate(timeout=60)
    assert "lost" in last_account(cluster).doubts


def test_a_step_that_ran_without_any_policy_spoils_the_account_of_the_others(cluster):
    wait = "echo >{0}; until [ -e {1} ]; do sleep 0.05; done"
    script = (
        f"srun true; {wait.format('first', 'go')}; srun {TAKE} 9000; {wait.format('last', 'next')}; srun true"
    )
    client = cluster.popen("salloc", *THREE.split(), "sh", "-c", script)
    wait_for((cluster.work / "first").exists)
    wait_for(lambda: not cluster.named("slurmstepd"))
    with without_policy(cluster):
        (cluster.work / "go").touch()
        wait_for((cluster.work / "last").exists)
    (cluster.work / "next").touch()
    assert "the task runs without a new cap" in client.communicate(timeout=60)[1]
    assert (last_account(cluster).used, last_account(cluster).doubts) == ("unknown", {"lost"})


def test_a_refusal_names_the_process_that_holds_the_budget(cluster):
    script = f"{TAKE} +3000 wait=go >first & {STARTED}; echo $!; {TAKE} 1000; touch go; wait"
    output = cluster.sbatch(script, "--gres=shard:1")
    holder = f"hold 3.7 GiB (3.3 GiB in process {output.splitlines()[1]}, {os.path.basename(PYTHON)}), "
    assert holder in said(output)[1]


def test_the_receipt_has_a_line_of_its_own(cluster):
    script = f"{TAKE} 1648; printf 50%% >&2"
    assert cluster.sbatch(script, *THREE.split()).endswith(f"\n50%\nshardguard: {SPARE}\n")
    assert shell(cluster, f"srun {THREE} sh -c '{script}'").endswith(f"\n50%\nshardguard: {SPARE}\n")
