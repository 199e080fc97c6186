"""Reading the plan, and finding each device's share in it."""

import subprocess

import pytest

from tests.guard.job import ROOM, share
from tests.helpers import cases

MATCHING = cases.load("device_matching")["cases"]

BUDGETS = {0: 1024, 1: 4096}
ORDERS = {
    None: [0, 1],
    "0,1": [0, 1],
    "1,0": [1, 0],
    "1": [1],
    "1, 0": [1, 0],
    "{1},{0}": [1, 0],
    "{1:.12},0": [1, 0],
}


def budgets(job, count, **settings):
    process = job.process(**settings)
    return [process.start(device).free_mib() + 128 for device in range(count)]


@pytest.mark.parametrize("case", MATCHING, ids=lambda case: case["name"])
def test_a_device_is_matched_to_its_share_as_in_python(toolchain, case):
    """The library knows a card's index, and not its entry in CUDA_VISIBLE_DEVICES."""
    argv, env = toolchain.launch(
        toolchain.compile("step_budget", ["step_budget.c"]), {"SHARDGUARD_PLAN": case["plan"]}
    )
    entries = ["0", "1"] if case["visible"] is None else case["visible"].split(",")
    entry = "".join(entries[case["ordinal"] :][:1]).strip()
    device = [entry if entry.isdigit() else "63", case["uuid"], str(case["memory_mib"] << 20)]
    budget = case.get("library_mib", case["budget_mib"])
    assert int(subprocess.check_output([*argv, *device], env=env)) == budget << 20


@pytest.mark.parametrize("visible", ORDERS)
@pytest.mark.parametrize("known_by", ["uuid", "uuid as id"])
def test_gpus_keep_their_own_budgets_in_any_order(job, gpus, visible, known_by):
    """https://github.com/Project-HAMi/HAMi/issues/320: the wrong GPU under CUDA_VISIBLE_DEVICES."""
    if known_by == "uuid as id":
        job.shares = [share(gpus.uuids[0][:12]), share(gpus.uuids[1].upper(), job=2)]
    found = budgets(job, len(ORDERS[visible]), CUDA_VISIBLE_DEVICES=visible and visible.format(*gpus.uuids))
    assert found == [BUDGETS[card] for card in ORDERS[visible]]


@pytest.mark.parametrize("visible", [order for order in ORDERS if "{" not in (order or "")])
def test_so_they_do_where_neither_their_uuids_nor_their_memory_is_known(job, visible):
    job.shares = [share("0"), share("1", job=2)]
    found = budgets(job, len(ORDERS[visible]), CUDA_VISIBLE_DEVICES=visible)
    assert found == [BUDGETS[card] for card in ORDERS[visible]]


def test_a_uuid_beats_an_id(job, gpus):
    job.shares = [share("1", gpus.uuids[0]), share("0", gpus.uuids[1].replace("GPU", "MIG"), job=2)]
    assert budgets(job, 2) == [1024, 4096]


def test_the_order_is_the_one_that_the_driver_started_with(job):
    job.shares = [share("0"), share("1", job=2)]
    process = job.process(CUDA_VISIBLE_DEVICES="0,1")
    process.run("setenv", "CUDA_VISIBLE_DEVICES", "1,0", 1)
    process.cuInit(0)
    process.run("setenv", "CUDA_VISIBLE_DEVICES", "0", 1)
    assert process.start(0).free_mib() == 4096 - 128


def test_processes_that_number_a_gpu_differently_share_its_budget(job):
    job.shares = [share("0"), share("1", job=2)]
    job.start(1, CUDA_VISIBLE_DEVICES="0,1").allocate(1000)
    assert job.start(0, CUDA_VISIBLE_DEVICES="1").free_mib() == 4096 - 2 * 128 - 1000


def test_a_gpu_that_matches_nothing_gets_the_smallest_share_of_its_own_memory(job):
    job.shares = [share("5", memory_mib=100, total=2), share("", memory_mib=100, total=8), share("7", job=3)]
    assert budgets(job, 2) == [512, 1024]


def test_the_plans_memory_beats_the_drivers(job):
    job.shares = [share(memory_mib=2048)]
    assert budgets(job, 1) == [512]


@pytest.mark.parametrize(
    "plan",
    [
        "gpu=,,0,4,1,1,1 headroom=134217728",
        "  step=batch\theadroom=134217728\nfuture=1 gpu=0,,0,4,1,1,1,later,fields word ",
        "headroom=nonsense headroom=134217728 gpu=0,,0,4,1,4,1",
        "headroom=134217728 gpu=0,,4294967296,9999999999999999996,2499999999999999999,2499999999999999999,1",
        f"headroom=134217728 step={'s' * 50_000} gpu={'9' * 20_000},GPU-{'0' * 20_000},0,4,1,1,1",
    ],
    ids=range(5),
)
def test_a_plan_may_be_spelt_loosely(job, plan):
    assert job.start(SHARDGUARD_PLAN=plan).fill() == ROOM


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ("step=0", "it names no GPU"),
        ("%n%s\udcff", "it names no GPU"),
        ("gpu=", "is not ID,UUID"),
        ("gpu=0,,0,4,1,1", "is not ID,UUID"),
        ("gpu=0,,-1,4,1,1,1", "is not ID,UUID"),
        (f"gpu=0,,{2**64},4,1,1,1", "is not ID,UUID"),
        ("gpu=0,,0,0,0,0,1", "impossible counts"),
        ("gpu=0,,0,4,5,1,1", "impossible counts"),
        ("gpu=0,,0,4,1,1,0", "impossible counts"),
        ("gpu=0,,0,4,1,1,1 " * 65, "more than 64 GPUs"),
    ],
    ids=range(10),
)
def test_a_damaged_plan_is_named_once_and_holds_nothing(job, plan, reason):
    process = job.start(SHARDGUARD_PLAN=plan)
    process.allocate(4096 - 128)
    assert len(process.messages) == 1
    assert process.messages[0].startswith("shardguard: the driver layer is off")
    assert reason in process.messages[0]


def step_copy(job, step, shards, ledger):
    plan = job.env(step, [share(job=shards)])["SHARDGUARD_PLAN"]
    return {f"SHARDGUARD_PLAN_{step}": plan, f"SHARDGUARD_LEDGER_{step}": ledger}


@pytest.mark.parametrize("launcher", ["batch", "interactive", "9"])
def test_a_rank_that_got_mpiexecs_variables_keeps_its_own_nodes_plan_and_ledger(job, launcher):
    """The variables are those that MPICH 4.0's mpiexec leaves to a rank on the second node."""
    elsewhere = "/another/node/ledger"
    job.start(shares=[share(job=2)]).allocate(256)
    copies = step_copy(job, "10", 2, job.ledger)
    if launcher == "9":
        copies.update(step_copy(job, "9", 1, elsewhere))
    rank = job.start(step=launcher, SHARDGUARD_LEDGER=elsewhere, **copies)
    assert (rank.free_mib(), rank.messages) == (2048 - 2 * 128 - 256, [])


@pytest.mark.parametrize("step", ["3", "2", "", "x", "-4", "4x", "9" * 30])
def test_a_copy_that_is_not_a_later_steps_is_ignored(job, step):
    assert job.start(step="3", **step_copy(job, step, 2, job.ledger)).free_mib() == ROOM


def test_a_copy_holds_nothing_once_the_plan_is_unset(job):
    assert job.start(SHARDGUARD_PLAN=None, **step_copy(job, "1", 1, job.ledger)).free_mib() == 4096 - 128
