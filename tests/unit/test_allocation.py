"""Recorded jobs of three Slurm releases."""

import pytest

from shardguard.errors import ShareError
from shardguard.inventory.device import Device
from shardguard.settings import Settings
from shardguard.slurm import gres
from shardguard.slurm.allocation import of_job, resolve
from shardguard.slurm.job import Step
from tests.helpers import cases
from tests.unit.helpers import GIB, job

RECORDED = cases.load("gres")


def name(sample):
    return f"{sample['slurm']} {sample['layout']} {sample['command'][:50]} step {sample['step']}"


def resolved(sample, record):
    devices = [Device(count) for count in RECORDED["layouts"][sample["layout"]]["shards_by_slurm_index"]]
    step = Step(7, str(sample["step"]), sample["local_task_count"])
    held = [resolve(step, env, record, devices, Settings()) for env in sample["task_env"].values()]
    return {gpu.index: (gpu.step, gpu.total) for allocation in held for gpu in allocation.gpus}


@pytest.mark.parametrize("sample", RECORDED["samples"], ids=name)
def test_the_share_is_the_true_one(sample):
    detail = sample["gres_detail_str"][0]
    expected = {
        true["gpu_index"]: (true["k"] or gres.job_shards(detail)[true["gpu_index"]].held, true["n"])
        for true in sample["true_step_shards"]
    }
    assert resolved(sample, job(detail)) == expected


@pytest.mark.parametrize("sample", RECORDED["samples"], ids=name)
def test_without_the_controller_one_gpu_is_right_and_several_are_never_too_small(sample):
    found, truth = resolved(sample, None), sample["true_step_shards"]
    assert sorted(found) == [true["gpu_index"] for true in truth]
    for true in truth:
        shards, total = found[true["gpu_index"]]
        assert total == true["n"]
        assert shards == true["k"] if len(truth) == 1 else (true["k"] or 1) <= shards <= total


@pytest.mark.parametrize(("own", "expected"), [(0, (0, 2, 1)), (1, (1, 4, 2))])
def test_a_bound_task_in_a_device_cgroup_is_on_the_gpu_that_it_can_open(own, expected):
    case = RECORDED["extra"][1]
    env = {**case["env_all_tasks"], "SLURMD_TRES_BIND": "gres/shard:per_task:2"}
    devices = [Device(4, file=f"/dev/nvidia{n}") for n in range(2)]
    record = job(case["gres_detail_str"][0])
    [gpu] = resolve(Step(7, "0", 3), env, record, devices, Settings(), f"/dev/nvidia{own}".__eq__).gpus
    assert (gpu.index, gpu.step, gpu.procs) == expected


def test_a_bound_part_of_a_job_gives_each_task_its_own_shards():
    env = {"SLURM_SHARDS_ON_NODE": "6", "SLURM_STEP_GPUS": "1", "SLURM_GPUS_ON_NODE": "2"}
    env["SLURMD_TRES_BIND"] = "gres/gpu:closest+gres/shard:verbose,per_task:3"
    held = resolve(Step(7, "0", 2), env, job("shard:8(4/4,4/4)"), [], Settings())
    assert [(gpu.step, gpu.procs) for gpu in held.gpus] == [(3, 1)]
    assert not held.whole


def test_an_inventory_of_another_layout_lends_no_size():
    env, stale = {"SLURM_SHARDS_ON_NODE": "1"}, [Device(2, "t4", uuid="GPU-1", memory=16 * GIB)]
    [gpu] = resolve(Step(7, "0", 1), env, job("shard:a100:1(1/8)"), stale, Settings()).gpus
    assert (gpu.total, gpu.type, gpu.memory, gpu.uuid) == (8, "a100", 0, "")


def test_an_unknown_count_is_an_error_that_names_the_remedy():
    with pytest.raises(ShareError, match="shards_per_gpu="):
        resolve(Step(7, "0", 1), {"SLURM_SHARDS_ON_NODE": "1"}, job("shard:1(IDX:0)"), [], Settings())


@pytest.mark.parametrize("gpus", ["", "5", "0,1", "x", "9" * 5000])
def test_a_given_count_serves_without_controller_or_inventory(gpus):
    env = {"SLURM_SHARDS_ON_NODE": "2", "SLURM_STEP_GPUS": gpus}
    held = resolve(Step(7, "0", 1), env, None, [], Settings(["shards_per_gpu=8"]))
    assert {(gpu.step, gpu.total) for gpu in held.gpus} == {(2, 8)}


@pytest.mark.parametrize("case", cases.load("node_gres")["cases"], ids=lambda case: case["gres"][:60])
def test_a_nodes_gres_gives_its_gpus_counts(case):
    counts = [gpu.shards for gpu in gres.node_devices(case["gres"]) if gpu.shards]
    assert list(dict.fromkeys(counts)) == case["shards_per_sharded_gpu"]


@pytest.mark.parametrize(
    "detail", ["shard", "shard:1", "shard:1(x/4)", "shard(CNT:2)", "shard:1(IDX:0-99999999)"]
)
def test_a_detail_of_an_unknown_form_is_quoted_in_an_error(detail):
    with pytest.raises(ShareError, match="cannot read the job's shards from 'shard"):
        gres.job_shards(detail)


@pytest.mark.parametrize(
    ("detail", "shares", "whole"),
    [
        ("shard:3(0/4,3/8)", [(1, 3, 8)], False),
        ("shard:6(4/4,2/8)", [(0, 4, 4), (1, 2, 8)], False),
        ("shard:12(4/4,8/8)", [(0, 4, 4), (1, 8, 8)], True),
        ("gpu:1(IDX:0)", [], False),
    ],
)
def test_a_whole_job_holds_what_its_record_says(detail, shares, whole):
    held = of_job(job(detail), [], Settings())
    assert ([(gpu.index, gpu.step, gpu.total) for gpu in held.gpus], held.whole) == (shares, whole)
