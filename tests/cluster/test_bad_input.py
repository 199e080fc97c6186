"""Users' text stays text."""

import pytest

from shardguard.record import LONGEST_VALUE
from tests.cluster.shorthand import ONE, SRUN, ours, said
from tests.helpers.clusters import parse_env

FORGED = "x\nshardguard: job=1 step=0 user=root cap=none\x1b[2J"
HOSTILE = {"newlines": FORGED, "format": "%n%s%n %25", "bytes": "\udcff\udcfe\udc80", "100 kB": "é:" * 34000}
READ = [
    "SHARDGUARD",
    "PYTORCH_ALLOC_CONF",
    "CUPY_GPU_MEMORY_LIMIT",
    "SHARDGUARD_WROTE",
    "SLURM_SHARDGUARD_DECISION",
]


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_values_get_a_cap_and_forge_no_line(cluster, kind):
    before = len(cluster.logged())
    env = dict.fromkeys([*READ, "PYTHONPATH", "XLA_PYTHON_CLIENT_MEM_FRACTION"], HOSTILE[kind])
    result = cluster.srun("--gres=shard:1", f"--job-name={HOSTILE[kind][:20]}", env=env)
    assert result.env["PYTORCH_ALLOC_CONF"].endswith(f"per_process_memory_fraction:{ONE}")
    assert result.env["PYTHONPATH"].endswith(":" + HOSTILE[kind])
    assert len(cluster.logged()) == before + 1
    lines = result.stderr.removesuffix("\n").split("\n")
    assert all(line.startswith("shardguard: ") and line.isprintable() and len(line) < 600 for line in lines)
    assert not any(line.startswith("shardguard: job=") for line in lines)


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_values_come_back_byte_for_byte(cluster, kind):
    own = dict.fromkeys(["PYTORCH_ALLOC_CONF", "CUPY_GPU_MEMORY_LIMIT", "PYTHONPATH"], HOSTILE[kind])
    inner = f"{SRUN} --overlap --shardguard=off env -0".split()
    assert ours(parse_env(cluster.run("srun", "--gres=shard:1", *inner, env=own).stdout)) == own


def test_a_value_past_the_limit_is_left_alone_with_a_warning(cluster):
    value = "a:" + "1" * LONGEST_VALUE
    result = cluster.srun("--gres=shard:1", env={"PYTORCH_ALLOC_CONF": value})
    assert (result.env["PYTORCH_ALLOC_CONF"], result.env["SHARDGUARD_FRACTION"]) == (value, ONE)
    assert "PYTORCH_ALLOC_CONF is too long to be changed" in said(result.stderr)[0]


def test_two_long_variables_that_the_record_has_no_room_for_still_start(cluster):
    """Each fits, but SHARDGUARD_WROTE would repeat both, and exec refuses a variable of 128 KiB."""
    env = {"PYTORCH_ALLOC_CONF": "a:" + "1" * 70_000, "APPTAINER_MOUNT": "src=/" + "x" * 70_000}
    result = cluster.srun("--gres=shard:1", env=env)
    assert result.env["PYTORCH_ALLOC_CONF"].endswith(",per_process_memory_fraction:0.21875")
    assert result.env["APPTAINER_MOUNT"] == env["APPTAINER_MOUNT"]
    assert "APPTAINER_MOUNT is too long to be changed" in said(result.stderr)[0]
