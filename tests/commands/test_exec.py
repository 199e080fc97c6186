"""`shardguard exec`. tests/site/login has it inside a real ssh login."""

import pytest

from tests.cluster.shorthand import ours
from tests.commands.running import HOSTILE, hold, shardguard
from tests.helpers.clusters import OTHER_USER, PYTHON, parse_env
from tests.helpers.simgpu.test_cards import HOLDER, OUT_OF_MEMORY


def test_a_command_gets_the_jobs_gpu_layers_and_ledger(cluster, gpus):
    cluster.configure("layers=env,python,driver")
    hold(cluster, "--gres=shard:4")
    job = hold(cluster, "--gres=shard:1")
    env = parse_env(shardguard(cluster, "exec", job, "--", "env", "-0").stdout)
    assert (env["CUDA_VISIBLE_DEVICES"], env["SHARDGUARD_LIMIT_MB"]) == (gpus.uuids[1], "3584")
    assert env["SHARDGUARD_LEDGER"] == f"{cluster.state_dir}/n1/jobs/{job}/ledger"
    greedy = shardguard(cluster, "exec", job, "--timeout=9", "--", PYTHON, "-c", HOLDER, "5000")
    assert greedy.stdout == f"{OUT_OF_MEMORY}\n"


def test_the_command_has_its_arguments_signals_and_exit_code_as_in_a_shell(cluster):
    hold(cluster, "--gres=shard:1")
    script = [
        "sh",
        "-c",
        'printf "%s|" "$@"; grep SigIgn /proc/self/status; exit 9',
        "sh",
        HOSTILE,
        "--",
        "-h",
    ]
    result = shardguard(cluster, "exec", "--", *script)
    assert (result.returncode, result.stdout) == (9, cluster.run(*script).stdout)
    for program, status in (("nonesuch", 127), ("", 127), ("/etc/passwd", 126)):
        result = shardguard(cluster, "exec", "--", program)
        assert (result.returncode, f"cannot run {program!r}" in result.stderr) == (status, True)


def test_in_a_job_without_shards_the_command_is_untouched(cluster):
    job, options = hold(cluster, "--gres=gpu:1"), {"env": {"LANG": "C", "LC_ALL": "", "LC_CTYPE": ""}}
    result = shardguard(cluster, "exec", job, "--", "env", "-0", **options)
    assert (parse_env(result.stdout), result.stderr) == (
        parse_env(cluster.run("env", "-0", **options).stdout),
        "",
    )


def test_a_job_that_opted_out_gives_its_gpu_and_no_cap(cluster, gpus):
    job = hold(cluster, "--gres=shard:1", "--shardguard=off")
    env = parse_env(shardguard(cluster, "exec", job, "--", "env", "-0").stdout)
    assert (env["CUDA_VISIBLE_DEVICES"], ours(env)) == (gpus.uuids[0], {})


def test_inside_one_job_it_says_whose_budget_another_jobs_command_counts_against(cluster):
    job = hold(cluster, "--gres=shard:2")
    result = shardguard(cluster, "exec", job, "--", "true", inside=["srun", "--gres=shard:1"])
    assert result.returncode == 0 and f"`srun --overlap --jobid={job}` starts one" in result.stderr


@pytest.mark.parametrize(
    ("option", "seen"),
    [("off", "0 none"), ("layers=env+python", "0 7680"), ("on", "1 7680")],
)
@pytest.mark.parametrize("way", ["exec", "exports"])
def test_the_library_carries_nothing_of_one_job_into_another(cluster, way, option, seen):
    cluster.configure("")
    job = hold(cluster, "--gres=shard:2", f"--shardguard={option}")
    show = "echo $(grep -cm1 libshardguard /proc/self/maps) ${SHARDGUARD_LIMIT_MB-none} $SHARDGUARD_LEDGER"
    ways = {
        "exec": '"$0" exec $1 -- sh -c "$2"',
        "exports": 'eval "$("$0" explain $1 --exports)"; sh -c "$2"',
    }
    result = cluster.run(
        "srun", "--gres=shard:1", "sh", "-c", ways[way], cluster.installation.command, job, show
    )
    ledger = [f"{cluster.state_dir}/n1/jobs/{job}/ledger"] * (option == "on")
    assert result.stdout.split() == seen.split() + ledger, result.stderr


@pytest.mark.parametrize(
    ("words", "status", "says"),
    [
        ((), 2, "needs a command after --"),
        (("7", "echo", "ran"), 2, "needs a command after --"),
        (("7", "--"), 2, "needs a command after --"),
        (("seven", "--", "echo", "ran"), 2, "expected a job's id"),
        (("99999", "--", "echo", "ran"), 3, "Slurm does not list job 99999"),
        (("--", "echo", "ran"), 3, "you have none running"),
    ],
)
def test_without_a_job_or_a_command_nothing_runs(cluster, words, status, says):
    result = shardguard(cluster, "exec", *words)
    assert (result.returncode, result.stdout, says in result.stderr) == (status, "", True), result.stderr


@pytest.mark.root
def test_another_users_job_is_refused(cluster):
    job = hold(cluster, "--gres=shard:1", user=OTHER_USER)
    result = shardguard(cluster, "exec", job, "--", "echo", "ran")
    assert (result.returncode, result.stdout, "is not yours" in result.stderr) == (3, "", True)
