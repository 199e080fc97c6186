"""The receipt, through real Slurm, on simulated GPUs of 16 GiB with 4 shards. A context takes 400 MiB."""

import os
import shutil
from pathlib import Path

import pytest

from shardguard.plan import MIB
from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import on_terminal, said
from tests.helpers.clusters import EMBEDDED, PYTHON, wait_for
from tests.helpers.quick import QUICK
from tests.helpers.simgpu import SimulatedGpus

LINE = "layers=env,python,driver,view"
TAKE = f"{PYTHON} take.py"
THREE = "-w n1 --gres=shard:3"
SPARE = "peak 2 of 12 GiB; 1 shard would do (--gres=shard:a100:1)"  # after 1648 MiB


def start(starter, folder, **options):
    gpus = SimulatedGpus(folder, [16384], context_mib=400)
    cluster = starter(LINE, gpus=gpus, layouts=[Layout.of([("a100", 4)])] * 2, **options)
    Path(shutil.copy(Path(__file__).with_name("take.py"), cluster.work)).chmod(0o644)
    return cluster


@pytest.fixture(
    scope="module", params=[EMBEDDED] if QUICK else [False, True], ids=lambda e: ["warm", "embedded"][e]
)
def shared_cluster(request, start_module_cluster, public_module_path):
    return start(start_module_cluster, public_module_path / str(request.param), embedded=request.param)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.configure(LINE)
    yield shared_cluster
    shared_cluster.run("scancel", "--partition=gpu", user="root")
    shared_cluster.wait_until_empty()
    assert shared_cluster.drained() == []


def receipts(output):
    lines = [line[len("shardguard: ") :].strip() for line in said(output)]
    return [line for line in lines if line.startswith(("peak", "sampled peak"))]


def last_account(cluster):
    cluster.wait_until_empty()
    return cluster.accounts()[-1]


def shell(cluster, command):
    result = cluster.run("sh", "-c", command)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def test_a_job_with_shards_to_spare_is_told_what_would_do_and_that_request_does(cluster):
    result = cluster.run("srun", *f"{THREE} {TAKE} 100 1648 500".split())
    assert (result.returncode, result.stdout, result.stderr.splitlines()[-1]) == (
        0,
        "",
        f"shardguard: {SPARE}",
    )
    assert len(said(shell(cluster, f"srun --gres=shard:a100:1 {TAKE} 1648"))) == 1, "the notice alone"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{TAKE} 2800", ["peak 3.12 of 12 GiB; 2 shards would do (--gres=shard:a100:2)"]),  # the margin
        (f"{TAKE} 100", ["peak 500 MiB of 12 GiB; 1 shard would do (--gres=shard:a100:1)"]),
        (f"{TAKE} 1648 20000", ["peak 2 of 12 GiB; the job ran into its cap"]),
        (f"{TAKE} 9000", []),  # three quarters of its card, as JAX takes
        ("true", []),
        (f"sh -c '{TAKE} 1648; exit 3' || true", []),
        (f"--shardguard=quiet {TAKE} 1648 20000", []),
        (f"--shardguard=off {TAKE} 1648", []),
        (f"--export=ALL,SHARDGUARD=quiet {TAKE} 1648", []),
        # Each of two tasks gets half of any budget, and the first needs all of this.
        (
            f"-n2 sh -c '[ $SLURM_PROCID = 1 ] || {TAKE} 1648'",
            ["peak 2 of 12 GiB; 2 shards would do (--gres=shard:a100:2)"],
        ),
        (f"sh -c '{TAKE} 1648; head -c 135168 /dev/urandom >$SHARDGUARD_LEDGER'", []),
        (f"sh -c '{TAKE} 1648; truncate -s 1T $SHARDGUARD_LEDGER; chmod 0 $SHARDGUARD_LEDGER'", []),
    ],
)
def test_srun_has_a_receipt_only_with_something_to_say(cluster, command, expected):
    assert receipts(shell(cluster, f"srun {THREE} {command}")) == expected
    assert "no receipt" not in cluster.logged()[-1]


def test_without_the_driver_layer_only_the_readings_can_give_a_peak(cluster):
    output = shell(cluster, f"srun {THREE} --shardguard=layers=env+python {TAKE} 1648")
    assert [line for line in receipts(output) if not line.startswith("sampled ")] == []
    assert last_account(cluster).sampled


def test_a_share_of_compute_leaves_the_advice_alone(cluster):
    cluster.configure(f"{LINE} compute=share")
    assert receipts(shell(cluster, f"srun {THREE} {TAKE} 1648")) == [SPARE]


def test_a_step_with_a_terminal_has_its_receipt_there(cluster):
    output = shell(cluster, on_terminal(f"srun {THREE} --pty sh -c 'tty; {TAKE} 1648'"))
    assert "/dev/pts/" in output and receipts(output) == [SPARE]


def test_a_failed_job_keeps_its_exit_code_and_is_told_that_it_ran_into_its_cap(cluster):
    result = cluster.run("srun", "--gres=shard:1", "sh", "-c", f"{TAKE} +1648 3000; exit 7")
    assert result.returncode == 7
    assert said(result.stderr)[1].endswith("it needed at least 4.9 GiB; ask for --gres=shard:a100:2")
    assert receipts(result.stderr) == ["peak 2 of 4 GiB; the job ran into its cap"]


def test_the_site_can_silence_the_notice_and_the_receipt_but_not_a_refusal(cluster):
    cluster.configure(f"{LINE} quiet=yes")
    assert said(shell(cluster, f"srun {THREE} {TAKE} 1648")) == []
    (line,) = said(shell(cluster, f"srun {THREE} {TAKE} 20000"))
    assert line.startswith("shardguard: refused")


def test_a_script_of_many_steps_has_one_receipt_at_its_end_with_the_largest_peak(cluster):
    output = cluster.sbatch(
        f"for mib in 10 1648 20 30 40; do srun {TAKE} $mib; done; echo end", *THREE.split()
    )
    assert receipts(output) == [SPARE] and output.endswith(f"end\nshardguard: {SPARE}\n")


def test_steps_that_overlap_count_together(cluster):
    script = f"""rm -f go first
        srun --overlap {TAKE} +624 wait=go >first &
        until [ -s first ]; do sleep 0.05; done
        srun --overlap {TAKE} 624; touch go; wait"""
    assert receipts(cluster.sbatch(script, *THREE.split())) == [SPARE]


@pytest.mark.parametrize(
    "step", ["srun false", f"srun --shardguard=off {TAKE} 9000", f"srun --gres=shard:1 {TAKE} 100"]
)
def test_a_script_gets_no_advice_after_a_step_that_failed_went_uncounted_or_was_smaller(cluster, step):
    assert "would do" not in cluster.sbatch(f"{step}; {TAKE} 1648", *THREE.split())


def test_a_script_that_ends_before_its_step_gets_no_advice(cluster):
    script = f"rm -f first; srun {TAKE} 1648 wait=never >first & until [ -s first ]; do sleep 0.05; done"
    assert receipts(cluster.sbatch(script, *THREE.split())) == []


def test_a_step_that_joins_a_batch_job_leaves_the_receipt_to_it(cluster):
    job = cluster.hold(*THREE.split())
    assert receipts(shell(cluster, f"srun --jobid={job} --overlap {TAKE} 1648")) == []


def test_the_steps_of_salloc_add_up_to_one_account_and_none_is_advised_alone(cluster):
    before, requests = cluster.ends(), cluster.requests()[0]
    steps = "; ".join(f"srun {TAKE} {mib}" for mib in (500, 7000, 500, 10))
    assert receipts(shell(cluster, f"salloc {THREE} sh -c '{steps}'")) == []
    account = last_account(cluster)
    assert (account.peak // MIB, account.is_whole) == (7400, True)
    assert cluster.ends() - before == {"ended_within_budget": 1}
    assert cluster.requests()[0] - requests <= 2, "the record, and salloc's own"


def test_a_step_that_joins_an_allocation_from_outside_is_not_advised_alone(cluster):
    job = shell(cluster, f"salloc --no-shell {THREE}").split("allocation ")[-1].split()[0]
    steps = "; ".join(f"srun --jobid={job} {TAKE} {mib}" for mib in (500, 7000))
    assert receipts(shell(cluster, f"{steps}; scancel {job}")) == []
    assert last_account(cluster).peak // MIB == 7400


def test_a_step_of_salloc_is_told_only_of_its_own_refusal(cluster):
    output = shell(cluster, f"salloc {THREE} sh -c 'srun {TAKE} 1648 20000; srun {TAKE} 10'")
    assert receipts(output) == ["peak 2 of 12 GiB; the job ran into its cap"]
    assert last_account(cluster).refused


def test_an_interactive_step_speaks_for_the_steps_inside_it(cluster):
    inner = f"srun --interactive --preserve-env --pty sh -c 'srun {TAKE} 1648; srun {TAKE} 10'"
    assert receipts(shell(cluster, on_terminal(f"salloc {THREE} {inner}"))) == [SPARE]


def test_a_requeued_job_starts_its_peak_afresh(cluster):
    script = f'if [ -z "$SLURM_RESTART_COUNT" ]; then {TAKE} +5000 20000 wait=never; else {TAKE} 1648; fi'
    flags = ["--parsable", "-o", "requeued", "--open-mode=append", *THREE.split()]
    output = cluster.work / "requeued"
    job = cluster.run("sbatch", *flags, "--wrap", script).stdout.strip()
    wait_for(lambda: output.exists() and "waiting" in output.read_text())
    cluster.run("scontrol", "requeue", job, user="root")
    wait_for(lambda: cluster.run("squeue", "-h", "-j", job, "-o", "%t").stdout.strip() == "PD")
    # slurmd refuses a credential from the second in which it revoked the first run's.
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+2", user="root")
    cluster.wait_until_empty()
    assert receipts(output.read_text()) == ["peak 5.27 of 12 GiB; the job ran into its cap"]
    assert (last_account(cluster).peak // MIB, last_account(cluster).refused) == (2048, False)


def test_each_node_of_an_srun_speaks_for_itself(cluster):
    output = shell(cluster, f"srun -N2 --gres=shard:3 sh -c '{TAKE} $((1648 + 2048 * SLURM_NODEID))'")
    assert sorted(receipts(output)) == [
        "peak 2 of 12 GiB on n1; 1 shard would do there",
        "peak 4 of 12 GiB on n2; 2 shards would do there",
    ]


def test_a_script_on_two_nodes_gets_no_advice_from_one_of_them(cluster):
    flags = ["-N2", "--gres=shard:3"]
    assert receipts(cluster.sbatch(f"srun {TAKE} 1648; srun {TAKE} 10", *flags)) == []
    output = cluster.sbatch(f"srun {TAKE} 1648 20000", *flags)
    assert receipts(output) == ["peak 2 of 12 GiB on n1; the job ran into its cap"]


def test_each_component_of_a_heterogeneous_job_has_its_own(cluster):
    expected = [
        "peak 2 of 12 GiB in component 0; 1 shard would do (--gres=shard:a100:1)",
        "peak 2 of 8 GiB in component 1; 1 shard would do (--gres=shard:a100:1)",
    ]
    second = "-w n2 --gres=shard:2"
    assert sorted(receipts(shell(cluster, f"srun {THREE} : {second} {TAKE} 1648"))) == expected
    script = f"#SBATCH {THREE}\n#SBATCH hetjob\n#SBATCH {second}\nsrun --het-group=0,1 {TAKE} 1648"
    output = cluster.sbatch(script)
    assert receipts(output) == expected[:1], "more steps could follow in the second"


def test_an_installation_that_goes_during_a_step_costs_at_most_its_receipt(cluster):
    """The agent has the policy loaded. A lost receipt is logged, but only where there could be one."""
    policy = cluster.installation.prefix / "lib/shardguard/policy.so"
    hidden = policy.with_suffix(".hidden")
    for flags, words, due in (
        ("--gres=gpu:1", "1648", 0),
        ("--gres=shard:3", None, 0),
        ("--gres=shard:3", "1648", 1),
    ):
        go = cluster.work / "go"
        go.unlink(missing_ok=True)
        program = f"{TAKE} {words} wait=go" if words else "echo waiting; until [ -e go ]; do sleep 0.02; done"
        before = len(cluster.logged())
        srun = cluster.popen("srun", "-w", "n1", flags, "sh", "-c", program)
        assert srun.stdout.readline() == "waiting\n"
        policy.rename(hidden)
        try:
            go.touch()
            given = len(receipts(srun.communicate(timeout=60)[1]))
        finally:
            hidden.rename(policy)
        lost = sum("has no receipt" in line for line in cluster.logged()[before:])
        assert (given + lost, srun.returncode) == (due, 0)
        assert not (given and cluster.embedded)
    cluster.wait_for_agents()


def test_a_receipt_that_cannot_be_written_holds_up_no_job(cluster):
    """Its output is a full pipe that nobody reads."""
    pipe = cluster.work / "full"
    os.mkfifo(pipe)
    pipe.chmod(0o666)
    fd = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    try:
        before = len(cluster.logged())
        script = f"{TAKE} 1648 wait=filled >started"
        for name in ("filled", "started"):
            (cluster.work / name).unlink(missing_ok=True)
        cluster.run("sbatch", "-o", "/dev/null", "-e", pipe, *THREE.split(), "--wrap", script)
        wait_for((cluster.work / "started").exists)
        with pytest.raises(BlockingIOError):
            while True:
                os.write(fd, b"x")
        (cluster.work / "filled").touch()
        cluster.wait_until_empty()
        assert "has no receipt" in cluster.logged()[before:][-1]
        wait_for(lambda: not cluster.named("shardguard"))
    finally:
        os.close(fd)
        pipe.unlink()
