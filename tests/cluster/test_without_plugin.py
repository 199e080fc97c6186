"""`import shardguard` in a job, on a cluster that has no plugin."""

import json
import shutil

import pytest

from shardguard.sandbox.config import TWO_A100, Layout
from tests.cluster.shorthand import SRUN, said, slurm_release
from tests.helpers.clusters import PYTHON

PROGRAM = """
import json, os, subprocess, shardguard
child = subprocess.getoutput("/usr/bin/printenv PYTORCH_ALLOC_CONF")
print(json.dumps([shardguard.fraction(), shardguard.cap(), child.partition(":")[2]]))
"""
UNTOUCHED = [None, None, ""]


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    layouts = [TWO_A100, Layout.of([("a100", 8), ("t4", 2)]), Layout.of([("a100", 2), ("a100", 8)])]
    cluster = start_module_cluster(plugin=False, layouts=layouts)
    # The package alone, as pip installs it: no compiled part is needed.
    shutil.copytree(cluster.installation.packages / "shardguard", cluster.work / "shardguard")
    (cluster.work / "job.py").write_text(PROGRAM)
    return cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.configure(None)
    return shared_cluster


def answers(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("[") and line.endswith("]")]


def step(cluster, arguments, env=None, command=f"{PYTHON} job.py"):
    return cluster.run("sh", "-c", f"{SRUN} {arguments} {command}", env=env)


@pytest.mark.parametrize(
    ("arguments", "env", "expected"),
    [
        ("-w n1 --gres=shard:1", {}, [[0.25, 0.25, "0.25"]]),
        ("-w n1 --gres=shard:3 -n2", {}, [[0.375, 0.375, "0.375"]] * 2),
        ("-w n2 --gres=shard:t4:1", {}, [[0.5, 0.5, "0.5"]]),
        ("-w n2 --gres=shard:a100:1", {}, [[0.125, 0.125, "0.125"]]),
        ("-w n1 --gres=shard:1 -J 'a\nJobId=9 x'", {}, [[0.25, 0.25, "0.25"]]),
        ("-w n1 --gres=shard:4", {}, [[1.0, 1.0, ""]]),
        ("-w n1 --gres=none", {}, [UNTOUCHED]),
        ("-w n1 --gres=gpu:1", {"SLURM_SHARDS_ON_NODE": "2"}, [UNTOUCHED]),
        ("-w n1 --gres=shard:1", {"SHARDGUARD": "off"}, [[0.25, None, ""]]),
        ("-w n1 --gres=shard:2", {"SHARDGUARD": "procs=4"}, [[0.125, 0.125, "0.125"]]),
        ("-w n3 --gres=shard:4", {"SHARDGUARD_SHARDS_PER_GPU": "8"}, [[0.5, 0.5, "0.5"]]),
        ("-w n1 --gres=gpu:1", {"SHARDGUARD_SHARDS_PER_GPU": "8", "SLURM_SHARDS_ON_NODE": "2"}, [UNTOUCHED]),
    ],
)
def test_an_import_caps_the_process_and_its_children(cluster, arguments, env, expected):
    result = step(cluster, arguments, env)
    assert answers(result.stdout) == expected, result.stderr
    assert len(said(result.stderr)) == bool(expected[0][2])


def test_older_slurm_misjudges_gpus_of_one_type_with_unequal_counts(cluster):
    share = 0.5 if slurm_release() >= (23, 11) else 0.8
    assert answers(step(cluster, "-w n3 --gres=shard:4").stdout)[0][0] == share


def test_outside_a_job_it_does_nothing(cluster):
    result = cluster.run(PYTHON, "job.py")
    assert (answers(result.stdout), result.stderr) == ([UNTOUCHED], "")


def test_the_notice_gives_the_share(cluster):
    notice = step(cluster, "-w n1 --gres=shard:1").stderr
    assert notice.startswith("shardguard: this job has 25% of the GPU's memory (1 of 4 shards")


def test_a_batch_job_on_several_nodes_and_its_inner_step_each_get_their_own(cluster):
    inner = f"{SRUN} -N1 -n1 -w n2 --gres=shard:1 {PYTHON} job.py"
    script = f"{PYTHON} job.py; {PYTHON} -c 'import os, shardguard; os.system(\"{inner}\")'"
    output = cluster.sbatch(script, "-w", "n[1-2]", "--gres=shard:3")
    assert answers(output) == [[0.75, 0.75, "0.75"], [0.125, 0.125, "0.125"]]


def test_a_cap_inherited_from_another_job_is_taken_back(cluster):
    submit = f"unset SLURM_JOB_ID SLURM_JOBID; {SRUN} -w n1 --gres=gpu:1 {PYTHON} job.py"
    result = step(
        cluster,
        "-w n1 --gres=shard:1",
        command=f"{PYTHON} -c 'import os, shardguard; os.system(\"{submit}\")'",
    )
    assert answers(result.stdout) == [UNTOUCHED], result.stderr


@pytest.mark.parametrize("count", ["", "many"])
def test_where_the_share_cannot_be_found_the_import_warns_and_the_functions_raise(cluster, count):
    result = step(
        cluster, "--gres=shard:1", {"SHARDGUARD_SHARDS_PER_GPU": count}, f"env PATH=/none {PYTHON} job.py"
    )
    [warning] = said(result.stderr)
    assert "not capped" in warning
    assert "ShareError" in result.stderr
    assert "set SHARDGUARD_SHARDS_PER_GPU" in result.stderr.splitlines()[-2] + result.stderr.splitlines()[-1]


def test_a_given_count_needs_no_scontrol(cluster):
    result = step(
        cluster, "--gres=shard:1", {"SHARDGUARD_SHARDS_PER_GPU": "5"}, f"env PATH=/none {PYTHON} job.py"
    )
    assert answers(result.stdout) == [[0.2, 0.2, "0.2"]]


@pytest.mark.parametrize(
    ("settings", "flag", "expected"),
    [
        ("gpu_memory=16G", "", [0.25, 0.25, "0.21875"]),
        ("gpu_memory=16G", "--shardguard=off", [0.25, None, ""]),
        ("mode=report quiet=yes", "", [0.25, None, ""]),
    ],
)
def test_it_leaves_the_plugins_decision_alone(cluster, settings, flag, expected):
    cluster.configure(settings)
    result = step(cluster, f"-w n1 --gres=shard:1 {flag}")
    assert answers(result.stdout) == [expected]
    assert len(said(result.stderr)) == bool(expected[2])


@pytest.mark.parametrize(
    "command", ["shardguard --help", f"{PYTHON} -m shardguard --help", f"{PYTHON} -mshardguard -h"]
)
def test_the_command_does_not_cap_itself(cluster, command):
    result = step(cluster, "--gres=shard:1", {"PYTHONPATH": str(cluster.installation.packages)}, command)
    assert (result.returncode, result.stderr) == (0, "")
