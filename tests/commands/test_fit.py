"""`shardguard fit`, checked against the caps that jobs really get."""

import pytest

from shardguard.sandbox.config import Layout
from tests.commands.running import MIB, report, rows, shardguard

SIZES = "gpu_memory=a100:80G,t4:16G"
LOGIN = "state_dir=/dev/null/state "  # so that there is no inventory to read


@pytest.fixture(scope="module")
def mixed(start_module_cluster):
    return start_module_cluster(
        SIZES, layouts=[Layout.of([("a100", 8)] * 2), Layout.of([("t4", 2), ("t4", 0)])]
    )


def asks(cluster, *arguments, **options):
    return [gpu["gres"] for gpu in report(cluster, "fit", *arguments, **options)["gpus"]]


@pytest.mark.parametrize(
    ("arguments", "a100", "t4"),
    [
        (["1"], 1, 1),
        (["7.5G"], 1, 1),
        (["7681M"], 1, 2),
        (["9728"], 1, 2),
        (["9729M"], 2, 2),
        (["16GiB"], 2, 2),
        (["17gb"], 2, None),
        (["80G"], 8, None),
        (["5G", "--procs=3"], 2, 2),
    ],
)
def test_it_gives_the_fewest_shards_of_each_type(mixed, arguments, a100, t4):
    mixed.configure(SIZES)
    assert asks(mixed, *arguments) == [f"--gres=shard:a100:{a100}", t4 and f"--gres=shard:t4:{t4}"]


@pytest.mark.parametrize("settings", ["", "headroom=3G", "headroom=0"])
def test_a_job_that_asks_for_that_gets_the_size_and_one_shard_fewer_does_not(mixed, settings):
    mixed.configure(f"{SIZES} {settings}")
    answer = report(mixed, "fit", "28G")["gpus"][0]
    cap, fewer = (
        int(mixed.srun(gres).env["SHARDGUARD_LIMIT_MB"])
        for gres in (answer["gres"], f"--gres=shard:a100:{answer['shards'] - 1}")
    )
    assert fewer < 28 * 1024 <= cap == answer["cap_bytes"] // MIB


def test_it_says_that_no_gpu_is_large_enough(mixed):
    mixed.configure(SIZES)
    result = shardguard(mixed, "fit", "81G")
    assert (
        result.returncode == 1
        and "no GPU is large enough for 81 GiB; the largest that this job can get has 80 GiB" in result.stdout
    )


def test_on_a_login_node_the_sizes_come_from_gpu_memory_and_it_says_if_that_is_missing(mixed):
    mixed.configure(LOGIN + "gpu_memory=a100:80G shard_layouts=a100:8+8,t4:2+0")
    lines = rows(shardguard(mixed, "fit", "10G", env={"SINFO_PARTITION": "other"}).stdout)
    assert lines[1] == "a100 81920 MiB 8 --gres=shard:a100:2 19968 MiB gpu,other"
    assert lines[2].startswith("t4 ? 2 size unknown") and "set gpu_memory=" in lines[3]
    mixed.configure(LOGIN)
    assert asks(mixed, "10G", status=1) == [None, None]


def test_on_a_node_the_sizes_come_from_the_inventory(cluster):
    assert (
        rows(shardguard(cluster, "fit", "4G").stdout)[1]
        == "a100 16384 MiB 4 --gres=shard:a100:2 7680 MiB gpu,other"
    )


def test_the_count_is_enough_on_every_gpu_that_the_request_may_land_on(start_cluster):
    cluster = start_cluster("gpu_memory=16G", layouts=[Layout.of([("a100", 4)]), Layout.of([("a100", 8)])])
    assert asks(cluster, "3G") == ["--gres=shard:a100:2"] * 2
    coarse, fine = report(cluster, "fit", "11G")["gpus"]
    assert (coarse["shards"], coarse["only_on_these_nodes"], coarse["nodes"]) == (3, True, ["n1"])
    assert (fine["shards"], fine["only_on_these_nodes"]) == (6, False)


def test_where_shards_have_no_type_the_request_has_none(start_cluster):
    lines = ("Name=gpu Type=a100 File=/dev/nvidia0", "Name=shard Count=4")
    cluster = start_cluster("gpu_memory=16G", layouts=[Layout("gpu:a100:1,shard:4", lines)])
    assert asks(cluster, "4G") == ["--gres=shard:2"]
    assert cluster.srun("--gres=shard:2").env["SHARDGUARD_LIMIT_MB"] == "7680"
