"""The share is right on every GPU of every layout."""

import pytest

from shardguard.sandbox.config import Layout
from tests.cluster.shorthand import SRUN, ours, shares, slurm_release
from tests.helpers import cases

LAYOUTS = {
    name: (
        Layout(case["slurm_conf"].removeprefix("Gres="), tuple(case["gres_conf"])),
        case["shards_by_slurm_index"],
    )
    for name, case in cases.load("gres")["layouts"].items()
}
LAYOUTS["mebibytes"] = (Layout.of([("rtx_3090", 24576)] * 2), [24576, 24576])
NODES = {name: f"n{number}" for number, name in enumerate(LAYOUTS, 1)}
PLAN = "sh -c 'echo $SLURM_LOCALID ${SHARDGUARD_PLAN:-none}'"

needs_new_slurm = pytest.mark.skipif(slurm_release() < (23, 11), reason="Slurm has this from 23.11 on")


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    spread = (
        {"SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ"} if slurm_release() >= (23, 11) else {}
    )
    layouts = [layout for layout, _ in LAYOUTS.values()]
    return start_module_cluster("gpu_memory=t4:8G,16G headroom=0", layouts=layouts, slurm_conf=spread)


def task_shares(cluster, layout, arguments):
    result = cluster.run("sh", "-c", f"{SRUN} -w {NODES[layout]} {arguments} {PLAN}")
    assert result.returncode == 0, result.stderr
    plans = [line.split(" ", 1)[1] for line in sorted(result.stdout.splitlines())]
    return [None if plan == "none" else shares(plan) for plan in plans]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shard_is_a_share_of_its_own_gpu(cluster, layout):
    counts, node = LAYOUTS[layout][1], NODES[layout]
    seen, holders = {}, []
    while len(seen) < sum(map(bool, counts)):
        env = cluster.srun("-w", node, "--gres=shard:1").env
        index = int(env["SLURM_STEP_GPUS"])
        assert index not in seen
        seen[index] = float(env["SHARDGUARD_FRACTION"])
        cluster.wait_until_empty("--name=env")
        # Fill this GPU, so that the next job lands on another.
        holders.append(cluster.hold("-w", node, "--gres=shard:1"))
        holders.append(cluster.hold("-w", node, f"--gres=shard:{counts[index] - 1}"))
    cluster.cancel(*holders)
    for index, fraction in seen.items():
        assert 0.999 / counts[index] <= fraction <= 1 / counts[index]


def test_each_type_has_its_own_memory(cluster):
    node = NODES["mixedtyped"]
    assert cluster.srun("-w", node, "--gres=shard:a100:3").env["SHARDGUARD_LIMIT_MB"] == "6144"
    assert cluster.srun("-w", node, "--gres=shard:t4:1").env["SHARDGUARD_LIMIT_MB"] == "4096"


def test_untyped_shards_take_the_type_of_their_gpu(cluster):
    holder = cluster.hold("-w", NODES["mixed"], "--gres=shard:8")
    result = cluster.srun("-w", NODES["mixed"], "--gres=shard:1")
    cluster.cancel(holder)
    assert "(1 of 2 shards of an 8 GiB t4)" in result.stderr


def test_over_two_gpus_the_variables_take_the_smaller_and_the_plan_has_both(cluster):
    env = cluster.srun("-w", NODES["mixedtyped"], "--gres=shard:a100:3,shard:t4:1").env
    assert shares(env["SHARDGUARD_PLAN"]) == [(3, 8, 1), (1, 2, 1)]
    assert (env["SHARDGUARD_FRACTION"], env["SHARDGUARD_LIMIT_MB"]) == ("0.375", "4096")


@pytest.mark.parametrize(
    ("layout", "gres"), [("homog", "shard:4"), ("big", "shard:1024"), ("partial", "gpu:1"), ("homog", "none")]
)
def test_a_whole_gpu_or_none_is_left_alone(cluster, layout, gres):
    result = cluster.srun("-w", NODES[layout], f"--gres={gres}")
    assert ours(result.env) == {}
    assert result.stderr == ""


def test_a_step_on_the_second_node_gets_that_nodes_share(cluster):
    first, second = NODES["homog"], NODES["uneven"]
    script = f"{SRUN} -N1 -n1 -w {second} {PLAN}\n{SRUN} -N1 -n1 -w {first} {PLAN}"
    output = cluster.sbatch(script, "-w", f"{first},{second}", "--gres=shard:3")
    plans = [line[2:] for line in output.splitlines() if line.startswith("0 ")]
    on_second, on_first = map(shares, plans)
    assert on_first == [(3, 4, 1)]
    assert on_second in ([(3, 8, 1)], [(2, 2, 1), (1, 8, 1)])


@needs_new_slurm
@pytest.mark.parametrize(
    ("layout", "arguments", "expected"),
    [
        ("homog", "--gres=shard:6", [[(4, 4, 1), (2, 4, 1)]]),
        ("uneven", "--gres=shard:9", [[(2, 2, 1), (7, 8, 1)]]),
        ("homog", "--gres=shard:8", [None]),
        ("homog", "-n3 --gres=shard:6", [[(4, 4, 2), (2, 4, 2)]] * 3),
        ("homog", "-n2 --tres-per-task=gres/shard:1", [[(2, 4, 2)]] * 2),
        ("homog", "-n2 --tres-per-task=gres/shard:3", [[(3, 4, 1)]] * 2),
        ("homog", "-n3 --tres-per-task=gres/shard:2", [[(4, 4, 2)], [(4, 4, 2)], [(2, 4, 1)]]),
        ("uneven", "-n3 --tres-per-task=gres/shard:2", [[(2, 2, 1)], [(4, 8, 2)], [(4, 8, 2)]]),
    ],
)
def test_shards_over_several_gpus_and_per_task(cluster, layout, arguments, expected):
    assert task_shares(cluster, layout, arguments) == expected


@needs_new_slurm
def test_a_part_of_a_job_over_two_gpus_counts_the_lesser_on_each(cluster):
    script = "\n".join(f"{SRUN} -n1 --gres=shard:{count} {PLAN}" for count in (1, 5, 7))
    output = cluster.sbatch(script, "-w", NODES["homog"], "--gres=shard:7")
    found = [shares(line[2:]) for line in output.splitlines() if line.startswith("0 ")]
    assert found == [[(1, 4, 1)], [(4, 4, 1), (3, 4, 1)], [(4, 4, 1), (3, 4, 1)]]
