"""Which cap a process has on which device."""

import pytest

from shardguard.hook import caps
from shardguard.plan import MIB, Gpu, Plan
from tests.helpers import cases

GIB = 1024 * MIB
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}


def plan_of(*gpus, given=False):
    return Plan("0", 512 * MIB, given, list(gpus))


@pytest.mark.parametrize(
    ("gpus", "given", "env", "workers"),
    [
        (1, False, {}, 1),
        (1, False, {"LOCAL_WORLD_SIZE": "4", **TORCHRUN}, 4),
        (1, True, {"LOCAL_WORLD_SIZE": "4", **TORCHRUN}, 1),
        (2, False, {"LOCAL_WORLD_SIZE": "2", **TORCHRUN}, 1),
        (2, False, {"LOCAL_WORLD_SIZE": "3", **TORCHRUN}, 2),
        (4, False, {"LOCAL_WORLD_SIZE": "2", **TORCHRUN}, 1),
        (1, False, {"LOCAL_WORLD_SIZE": "2", "SLURM_GTIDS": "0,1", **TORCHRUN}, 2),
        (1, False, {"LOCAL_WORLD_SIZE": "2", "SLURM_GTIDS": "0,1"}, 1),
        (1, False, {"LOCAL_SIZE": "256"}, 1),
        (1, False, {"LOCAL_SIZE": "2", "LOCAL_RANK": "0"}, 2),
        (1, False, {"OMPI_COMM_WORLD_LOCAL_SIZE": "3", "SLURM_GTIDS": "0"}, 3),
        (1, False, {"MPI_LOCALNRANKS": "3"}, 3),
        *((1, False, {"LOCAL_WORLD_SIZE": bad}, 1) for bad in ("", "0", "-2", "auto", "²")),
    ],
)
def test_workers_on_one_gpu_divide_its_part(gpus, given, env, workers):
    plan = plan_of(*[Gpu("", "", GIB, 4, 1, 1, 1)] * gpus, given=given)
    assert caps.workers(plan, env) == workers


@pytest.mark.parametrize(
    ("uuids", "drivers_uuid", "visible", "mib"),
    [
        pytest.param(("GPU-aa", "GPU-bb"), "GPU-aa", "3", 7680, id="the driver's UUID beats the index"),
        pytest.param(("GPU-aa", "GPU-bb"), "GPU-cc", "2", 1536, id="a stranger gets the smallest share"),
        pytest.param(("", ""), "GPU-aa", "2,3", 7680, id="by index where the plan has no UUIDs"),
        pytest.param(("GPU-aa", "GPU-bb"), "", "GPU-a", 7680, id="by a short UUID without a driver"),
        pytest.param(("MIG-aa", "MIG-bb"), "GPU-cc", "MIG-aa", 7680, id="a MIG instance by its own name"),
        pytest.param(("", ""), "", "7", 1536, id="an unknown index gets the smallest share"),
        pytest.param(("", ""), "", "", 1536, id="so does an empty list"),
    ],
)
def test_a_device_is_matched_to_its_share(monkeypatch, uuids, drivers_uuid, visible, mib):
    monkeypatch.setattr(caps.driver, "uuid", lambda ordinal: drivers_uuid)
    monkeypatch.setattr(caps.os, "environ", {"CUDA_VISIBLE_DEVICES": visible})
    plan = plan_of(Gpu("2", uuids[0], 16 * GIB, 2, 1, 1, 1), Gpu("3", uuids[1], 16 * GIB, 8, 1, 1, 1))
    assert caps.cap_of(plan, 0, 16 * GIB).mib == mib


@pytest.mark.parametrize("case", cases.load("device_matching")["cases"], ids=lambda case: case["name"])
def test_the_hook_gives_a_device_the_same_budget_as_the_driver_layer(monkeypatch, case):
    visible = {} if case["visible"] is None else {"CUDA_VISIBLE_DEVICES": case["visible"]}
    monkeypatch.setattr(caps.driver, "uuid", lambda ordinal: case["uuid"])
    monkeypatch.setattr(caps.os, "environ", visible)
    gpu = caps.share_of(Plan.decode(case["plan"]), case["ordinal"])
    assert gpu.changed(memory=gpu.memory or case["memory_mib"] * MIB).step_budget == case["budget_mib"] * MIB


@pytest.mark.parametrize("planned_gib", [16, 0])
@pytest.mark.parametrize(
    ("real_mib", "seen_mib"), [(16384, 3196), (0, 16384)], ids=["guarded", "library lost"]
)
def test_under_view_a_fraction_is_of_the_total_that_the_process_sees(
    monkeypatch, planned_gib, real_mib, seen_mib
):
    monkeypatch.setattr(caps.driver, "real_memory", lambda ordinal: real_mib * MIB)
    monkeypatch.setattr(caps.driver, "memory", lambda ordinal: seen_mib * MIB)
    plan = plan_of(Gpu("0", "", planned_gib * GIB, 4, 1, 1, 2))
    plan = plan.changed(view=True, reserve=900 * MIB)
    for cap, mib in ((caps.cap_of(plan, 0), 1536), (caps.cap_of(plan.leaving_reserve(), 0), 1148)):
        assert cap.mib == mib and mib - (not real_mib) <= cap.fraction * seen_mib < mib + 1
    assert 2048 <= caps.as_seen(plan, 0, 0.125, preallocates=True) * seen_mib < 2049
    assert caps.as_seen(plan, 0, 0.45, preallocates=True) == 0.45
