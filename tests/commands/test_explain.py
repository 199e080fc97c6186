"""`shardguard explain`, inside real steps and from outside them."""

import json

import pytest

from tests.commands.running import HOSTILE, HOSTILE_SHOWN, MIB, report, rows, shardguard
from tests.helpers.clusters import ESCAPE, parse_env

SHARD = ("srun", "--quiet", "--gres=shard:1")


def test_inside_a_step_it_shows_each_stage_in_mib(cluster):
    first_task = ("srun", "--gres=shard:3", "-n2", "sh", "-c", '[ $SLURM_PROCID = 1 ] || "$@"', "sh")
    lines = rows(shardguard(cluster, "explain", inside=first_task).stdout)
    assert lines[2:9] == [
        "GPU 0 a100",
        "memory 16384 MiB",
        "share 12288 MiB 3 of 4 shards; programs see a GPU of this size",
        "CUDA's total 11388 MiB the share less room for a context and its libraries",
        "part 6144 MiB the share over 2 processes: the step's tasks on this GPU",
        "headroom 512 MiB kept back for the CUDA context",
        "cap 5632 MiB for each process; the fraction 0.34375 of the real GPU",
    ]
    assert "PyTorch env, python, driver" in lines


@pytest.mark.parametrize(
    ("settings", "flags", "reason", "mib"),
    [
        ("", "--gres=shard:1 --shardguard=procs=8", None, 256),
        ("layers=env,python,driver", "--gres=shard:2", None, 7680),
        ("allow_off=no", "--gres=shard:1 --shardguard=off", None, 3584),
        ("", "--gres=shard:1 --shardguard=off", "opted_out", None),
        ("", "--gres=shard:4", "whole_gpu", None),
        ("", "--gres=gpu:1", "no_shards", None),
        ("exempt_accounts=lab", "--gres=shard:1 --account=lab", "exempt_account", None),
        ("mode=report", "--gres=shard:1", "report_mode", 3584),
        ("partitions=gpu", "--gres=shard:1 -p other", "other_partition", 3584),
        (None, "--gres=shard:1", "not_enabled", None),
    ],
)
def test_the_cap_or_the_reason_for_none_is_the_same_from_inside_and_outside(
    cluster, settings, flags, reason, mib
):
    cluster.configure(settings)
    inside = report(cluster, "explain", inside=("srun", *flags.split()))
    outside = report(cluster, "explain", cluster.hold(*flags.split()))
    for answer in (inside, outside):
        assert (answer["reason"], answer["cap_bytes"], answer["capped"]) == (
            reason,
            mib and mib * MIB,
            not reason,
        )
    assert (inside["undone"], outside["undone"]) == (None if reason else False, None)
    assert ("No cap: " in shardguard(cluster, "explain", str(outside["job"])).stdout) == bool(reason)


HOOKED = ["PyTorch", "JAX", "TensorFlow", "CuPy"]


@pytest.mark.parametrize(
    ("layers", "changes", "undone"),
    [
        ("env,python", "PYTORCH_ALLOC_CONF=expandable_segments:True", []),
        ("env,python", "PYTHONPATH=/elsewhere", ["TensorFlow"]),
        ("env,python", "-u SHARDGUARD_PLAN -u CUPY_GPU_MEMORY_LIMIT", ["TensorFlow", "CuPy"]),
        ("env,python", "-u JULIA_CUDA_HARD_MEMORY_LIMIT", ["CUDA.jl"]),
        ("env", "PYTORCH_ALLOC_CONF=per_process_memory_fraction:0.1 CUPY_GPU_MEMORY_LIMIT=1000", []),
        ("env", "PYTORCH_CUDA_ALLOC_CONF= XLA_PYTHON_CLIENT_MEM_FRACTION=0.9", ["PyTorch", "JAX"]),
        ("python", "-u PYTHONPATH", HOOKED),
        ("driver", "-u LD_PRELOAD", []),
        ("driver", ESCAPE, [*HOOKED, "CUDA.jl", "Paddle", "other CUDA programs"]),
    ],
)
def test_it_tells_for_which_programs_the_environment_has_undone_the_cap(cluster, layers, changes, undone):
    cluster.configure(f"layers={layers}")
    answer = report(cluster, "explain", inside=(*SHARD, "env", *changes.split()), status=int(bool(undone)))
    assert [entry["program"] for entry in answer["programs"] if not entry["layers"]] == undone


def test_a_process_with_none_of_the_jobs_variables_is_still_found_to_be_in_it(cluster):
    bare = ("env", "-i", ESCAPE, f"SLURM_CONF={cluster.etc}/slurm.conf", "PATH=/usr/bin")
    cluster.hold("--gres=shard:2")
    answer = report(cluster, "explain", inside=(*SHARD, *bare), status=1)
    assert (answer["cap_bytes"], answer["undone"]) == (3584 * MIB, True)


def test_inside_a_step_it_gives_the_cap_of_the_launch_after_the_settings_have_changed(cluster):
    changed = cluster.work / "changed.conf"
    changed.write_text((cluster.etc / "plugstack.conf").read_text().strip() + " headroom=1G mode=report\n")
    answer = report(cluster, "explain", "--plugstack", changed, inside=SHARD)
    assert (answer["reason"], answer["cap_bytes"]) == (None, 3584 * MIB)


def test_a_step_with_a_part_of_its_jobs_shards_gets_its_own_cap(cluster):
    output = cluster.sbatch("srun --gres=shard:1 shardguard explain --json 2>/dev/null", "--gres=shard:3")
    (gpu,) = json.loads(output[output.index("{") :])["gpus"]
    assert (gpu["job_shards"], gpu["step_shards"], gpu["cap_bytes"]) == (3, 1, 3584 * MIB)


def test_on_a_login_node_it_needs_no_inventory_and_no_bindings(cluster):
    job = cluster.hold("--gres=shard:1", "--array=5")
    (cluster.etc / "plugstack.conf").write_text(
        "optional /missing/spank_shardguard.so state_dir=/dev/null/state\n"
    )
    answer = report(cluster, "explain", f"{job}_5")
    assert (answer["job"], answer["fraction"], answer["cap_bytes"]) == (int(job), 0.25, None)
    assert "an opt-out or procs=N can be seen only on n1" in answer["notes"]
    assert "The cap is 25% of the GPU's memory" in shardguard(cluster, "explain").stdout
    assert "ask for --exports there" in shardguard(cluster, "explain", "--exports").stderr


def test_a_job_that_cannot_be_explained_is_one_clear_line(cluster):
    def error(*arguments):
        return report(cluster, "explain", *arguments, status=3)["error"]

    assert "you have none running; name one" in error()
    assert "Slurm does not list job 99999" in error("99999")
    held = cluster.run("sbatch", "--parsable", "--hold", "--wrap", "true").stdout.strip()
    assert "it is pending" in error(held)
    first, second = cluster.hold(), cluster.hold()
    assert f"several running: {first} {second}" in error()
    assert "does not run on n7, but on n1" in error(first, "--node=n7")


def after_exports(cluster, *arguments, env=None, then="cat /proc/self/environ"):
    script = f'eval "$(shardguard explain --exports "$@")" && {then}'
    result = cluster.run("sh", "-c", script, "sh", *arguments, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_exports_give_a_login_what_the_jobs_batch_script_has(cluster, gpus):
    cluster.configure("layers=env,python,driver")
    launched = cluster.srun("--gres=shard:2").env
    cluster.hold("--gres=shard:4")
    job = cluster.hold("--gres=shard:2")
    login = parse_env(after_exports(cluster, job))
    for name in (
        "PYTORCH_ALLOC_CONF",
        "CUPY_GPU_MEMORY_LIMIT",
        "PYTHONPATH",
        "LD_PRELOAD",
        "SHARDGUARD_LIMIT_MB",
    ):
        assert login[name] == launched[name]
    assert login["CUDA_VISIBLE_DEVICES"] == gpus.uuids[1]
    assert login["SHARDGUARD_LEDGER"] == f"{cluster.state_dir}/n1/jobs/{job}/ledger"


def test_exports_can_be_repeated_and_explain_then_finds_the_cap_intact(cluster):
    cluster.hold("--gres=shard:1")
    once = parse_env(after_exports(cluster, env={"PYTHONPATH": "/own"}))
    assert parse_env(after_exports(cluster, env=once)) == once
    assert json.loads(after_exports(cluster, then="shardguard explain --json"))["undone"] is False


def test_exports_inside_a_step_restore_that_steps_cap_and_not_the_jobs(cluster):
    cluster.configure("layers=env,python")  # with the library a script cannot lose the hook
    script = 'PYTHONPATH=/x; eval "$(shardguard explain --exports)"; echo $SHARDGUARD_LIMIT_MB $PYTHONPATH'
    lines = cluster.run("srun", "-n2", "--gres=shard:1", "sh", "-c", script).stdout.splitlines()
    assert lines == [f"1536 {cluster.installation.packages}/shardguard/hook/site:/x"] * 2


def test_names_and_the_users_own_values_stay_plain_text(cluster):
    job = cluster.hold("--gres=shard:1", "-J", HOSTILE)
    assert f"({HOSTILE_SHOWN})" in shardguard(cluster, "explain", job).stdout
    login = parse_env(after_exports(cluster, job, env={"PYTHONPATH": HOSTILE, "SHARDGUARD_WAS_a;b": "x"}))
    assert login["PYTHONPATH"] == f"{cluster.installation.packages}/shardguard/hook/site:{HOSTILE}"


def test_under_view_it_shows_the_smaller_card_and_the_true_one(cluster):
    lines = rows(shardguard(cluster, "explain", inside=SHARD).stdout)
    assert lines[3:5] == ["memory 16384 MiB", "share 4096 MiB 1 of 4 shards; programs see a GPU of this size"]
    assert "cap 3584 MiB for each process; the fraction 0.21875 of the real GPU" in lines
    assert "PyTorch env, python, driver" in lines and "Apptainer containers view" in lines


def test_in_a_launchers_worker_it_gives_that_workers_cap(cluster):
    worker = (*SHARD, "env", "LOCAL_WORLD_SIZE=2", "LOCAL_RANK=1")
    answer = report(cluster, "explain", inside=worker)
    assert (answer["cap_bytes"], answer["undone"]) == (1536 * MIB, False)
    shown = shardguard(cluster, "explain", inside=worker).stdout
    assert "with 2 workers each" in shown and "The cap is 1536 MiB per process" in shown
