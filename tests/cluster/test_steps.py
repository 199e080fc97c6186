"""Every kind of step is decided afresh."""

import pytest

from shardguard.sandbox.config import TWO_A100
from tests.cluster.shorthand import NOTICE, ONE, SHOW, SRUN, THREE, TWO, caps, ours, said
from tests.helpers.clusters import parse_env


def test_a_shard_job_sees_its_cap_in_every_frameworks_variable(cluster):
    result = cluster.srun("--gres=shard:1")
    assert result.env["USER"] != "root"
    assert result.stderr == NOTICE + "\n"
    expected = {
        "PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.21875",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.21875",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "CUPY_GPU_MEMORY_LIMIT": "3758096384",
        "JULIA_CUDA_HARD_MEMORY_LIMIT": "3758096384",
        "FLAGS_gpu_memory_limit_mb": "3584",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "SHARDGUARD_FRACTION": "0.21875",
        "SHARDGUARD_LIMIT_MB": "3584",
        "PYTHONPATH": f"{cluster.installation.packages}/shardguard/hook/site",
        "LD_PRELOAD": str(cluster.installation.guard),
    }
    internal = ("SHARDGUARD_PLAN", "SHARDGUARD_LEDGER", "SHARDGUARD_WROTE")
    assert {name: value for name, value in ours(result.env).items() if name not in internal} == expected


def test_tasks_divide_the_share_and_the_step_speaks_once(cluster):
    before = len(cluster.logged())
    result = cluster.run("sh", "-c", f"{SRUN} -n4 --gres=shard:2 {SHOW}")
    assert caps(result.stdout) == ["0.09375"] * 4
    [notice] = said(result.stderr)
    assert "8 GiB of GPU memory, 1.5 GiB per process" in notice
    [line] = cluster.logged()[before:]
    assert line.endswith(
        f" step=0 user={cluster.user} shards=2/4 gpus=0 cap=1536M fraction=0.09375 procs=4 "
        "layers=env,python,driver,view"
    )


def test_a_batch_script_is_one_task_and_its_steps_get_their_own_caps(cluster):
    steps = ["-n1", "-n2", "-n1 --gres=shard:1", "-n1 --overlap --gres=shard:2", "-n1 --gres=none"]
    script = "\n".join([SHOW, *(f"{SRUN} {step} {SHOW}" for step in steps)])
    output = cluster.sbatch(script, "-n2", "--gres=shard:3")
    assert caps(output) == [THREE, THREE, "0.34375", "0.34375", ONE, TWO, "none"]
    assert len(said(output)) == 4  # none for the step whose cap is the script's, nor for that without shards


def test_an_inner_step_under_export_none_is_capped_without_a_second_notice(cluster):
    output = cluster.sbatch(f"{SRUN} --export=NONE {SHOW}", "--gres=shard:1")
    assert caps(output) == [ONE]
    assert said(output) == [NOTICE]


@pytest.mark.parametrize("export", ["NONE", "PATH"])
def test_srun_is_capped_whatever_it_exports(cluster, export):
    assert cluster.srun(f"--export={export}", "--gres=shard:2").env["SHARDGUARD_FRACTION"] == TWO


def test_a_batch_job_that_exports_nothing_is_capped(cluster):
    assert caps(cluster.sbatch(f"{SHOW}", "--export=NIL", "--gres=shard:2")) == [TWO]


def test_the_steps_of_an_allocation_are_capped_but_not_its_shell(cluster):
    result = cluster.run("salloc", "--gres=shard:2", "sh", "-c", f"{SHOW}; {SRUN} {SHOW}")
    assert caps(result.stdout) == ["none", TWO]


def test_an_interactive_step_is_one_task(start_cluster):
    shell = '"--interactive --preserve-env /bin/sh typed.sh"'
    conf = {"LaunchParameters": "use_interactive_step", "InteractiveStepOptions": shell}
    cluster = start_cluster("gpu_memory=16G", slurm_conf=conf)
    (cluster.work / "typed.sh").write_text(f"{SHOW}; {SRUN} {SHOW}")
    result = cluster.run("salloc", "-n2", "--gres=shard:2")
    assert caps(result.stdout) == [TWO, ONE, ONE], result.stderr
    assert " step=interactive " in cluster.logged()[0]


def test_each_element_of_an_array_is_capped(cluster):
    assert caps(cluster.sbatch(SHOW, "--array=1-3", "--gres=shard:1")) == [ONE] * 3


def test_each_part_of_a_heterogeneous_job_has_its_own_cap(start_cluster):
    cluster = start_cluster("gpu_memory=16G", layouts=[TWO_A100] * 2)
    parts = f"-l -w n1 --gres=shard:1 {SHOW} : -w n2 --gres=shard:3 {SHOW}"
    output = cluster.run("sh", "-c", f"{SRUN} {parts}").stdout
    assert caps("\n".join(sorted(output.splitlines()))) == [ONE, THREE]
    script = "#SBATCH --gres=shard:1 --shardguard=procs=2\n#SBATCH hetjob\n#SBATCH --gres=shard:2\n"
    assert caps(cluster.sbatch(f"{script}{SRUN} --het-group=1 {SHOW}")) == [ONE]


def test_a_step_whose_binding_hides_its_gpu_is_capped(cluster):
    result = cluster.run("sh", "-c", f"{SRUN} -n2 --gres=shard:2 --gpu-bind=closest {SHOW}")
    assert caps(result.stdout) == [ONE, ONE]


@pytest.mark.parametrize(("gres", "cap"), [("shard:3", THREE), ("gpu:1", "none"), ("none", "none")])
def test_a_job_submitted_from_a_shard_job_gets_its_own_cap(cluster, gres, cap):
    (cluster.work / "inner.sh").write_text(f"#!/bin/sh\n{SHOW}\n{SRUN} {SHOW}\nenv -0 >env-{gres}\n")
    cluster.sbatch(f"sbatch --gres={gres} -o inner-{gres} inner.sh", "--gres=shard:1")
    cluster.wait_until_empty()
    assert caps((cluster.work / f"inner-{gres}").read_text()) == [cap, cap]
    env = parse_env((cluster.work / f"env-{gres}").read_text())
    assert (ours(env) == {}) == (cap == "none")


def test_stale_variables_do_not_cap_a_whole_gpu_or_free_a_shard(cluster):
    stale = "--export=ALL,SLURM_SHARDS_ON_NODE=1"
    assert ours(cluster.srun(stale, "--gres=gpu:1").env) == {}
    assert "SLURM_SHARDS_ON_NODE" not in cluster.srun("--gres=gpu:1", env={"SLURM_SHARDS_ON_NODE": "1"}).env
    limit = "--export=ALL,SLURM_SHARD_MEM_PER_GPU=0000:01:00.0=3002M"
    assert cluster.srun(limit, "--gres=shard:1").env["SHARDGUARD_FRACTION"] == ONE


def test_the_users_own_values_come_back_with_what_the_script_added(cluster):
    own = {
        "PYTORCH_ALLOC_CONF": "max_split_size_mb:128, per_process_memory_fraction:0.9",
        "CUPY_GPU_MEMORY_LIMIT": "90%",
        "PYTHONPATH": "/own",
    }
    script = f"""
        export PYTORCH_ALLOC_CONF=$PYTORCH_ALLOC_CONF,backend:native PYTHONPATH=/first:$PYTHONPATH:/last
        export FLAGS_gpu_memory_limit_mb=100
        {SRUN} --shardguard=off env -0 >restored
    """
    cluster.sbatch(script, "--gres=shard:1", env=own)
    assert ours(parse_env((cluster.work / "restored").read_text())) == {
        "PYTORCH_ALLOC_CONF": own["PYTORCH_ALLOC_CONF"] + ",backend:native",
        "CUPY_GPU_MEMORY_LIMIT": "90%",
        "PYTHONPATH": "/first:/own:/last",
        "FLAGS_gpu_memory_limit_mb": "100",
    }


def test_a_task_inherits_nothing_else_from_the_policy(cluster):
    state = "ls /proc/self/fd; grep -E '^(Sig[BIC]|Umask|Groups)' /proc/self/status; cat /proc/self/limits"
    command = [
        "sh",
        "-c",
        f'ulimit -Sn 200; {SRUN} --gres=shard:1 sh -c "{state}; cat /proc/\\$$/task/*/children"',
    ]
    capped = cluster.run(*command).stdout
    cluster.configure(None)
    plain = cluster.run(*command).stdout
    assert capped.splitlines()[:-1] == plain.splitlines()[:-1]
    assert len(capped.splitlines()[-1].split()) == 1  # cat itself


def test_a_job_without_shards_starts_no_policy(cluster):
    cluster.configure("on_error=fail no_such_setting=1")
    result = cluster.srun("--gres=gpu:1")
    assert result.stderr == ""
    assert not [name for name in result.env if "SHARDGUARD" in name]
