"""Under `view`, CUDA and NVML show a card of the budget's size: a quarter of the first simulated card."""

import os
import struct
import subprocess
import sys

import pytest

from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT, ROUTES, RTLD_DEFAULT, DriverError
from tests.helpers.simgpu import SimulatedGpus, build

CARD, RESERVED, BUDGET, CONTEXT, MODULE = 16384, 400, 4096, 700, 200
TRUE_TOTAL = CARD + RESERVED
MEMORY_V2 = 40 | 2 << 24


@pytest.fixture
def cards(tmp_path, toolchain):
    sizes = {"context_mib": CONTEXT, "module_mib": MODULE, "reserved_mib": RESERVED}
    return SimulatedGpus(tmp_path / "cards", [CARD] * 3, cc=toolchain.cc, **sizes)


@pytest.fixture
def viewed(tmp_path, toolchain, cards):
    job = Job(tmp_path, toolchain, [share("0", cards.uuids[0], CARD)], 512, cards.env(), view=True)
    yield job
    job.end()


def output(job, program, *arguments, **settings):
    argv, env = job.toolchain.launch(program, job.env(**settings))
    result = subprocess.run([*argv, *arguments], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def nvidia_smi(job, cards, **settings):
    """Each card's total, used and free MiB, to a process that has no CUDA."""
    query = "--query-gpu=memory.total,memory.used,memory.free", "--format=csv,noheader,nounits"
    lines = output(job, cards.nvidia_smi, *query, **settings).splitlines()
    return [tuple(map(int, line.split(", "))) for line in lines]


def nvml_call(process, name, *arguments):
    return process.call(process.dlsym(process.dlopen("libnvidia-ml.so.1"), name), *arguments)


def nvml_card(process):
    nvml_call(process, "nvmlInit_v2")
    return struct.unpack("Q", nvml_call(process, "nvmlDeviceGetHandleByIndex_v2", 0, OUT)[1])[0]


def by_nvml(process):
    """The first card's total, used and free MiB, on which both revisions of the call agree."""
    card, empty = nvml_card(process), struct.pack("I36x", MEMORY_V2)
    total, free, used = struct.unpack("3Q", nvml_call(process, "nvmlDeviceGetMemoryInfo", card, bytes(24))[1])
    second = struct.unpack("I4Q", nvml_call(process, "nvmlDeviceGetMemoryInfo_v2", card, empty)[1])
    assert second == (MEMORY_V2, total, 0, free, used)
    return total / MIB, used / MIB, free / MIB


def by_cuda(process, device=0):
    """The total and free MiB."""
    free, total = process.cuMemGetInfo_v2(OUT, OUT)
    assert process.cuDeviceTotalMem_v2(OUT, device) == process.cuMemGetInfo_v2(0, OUT) == total
    return total / MIB, free / MIB


@pytest.mark.parametrize("known", ["uuid and memory", "uuid", "neither"])
@pytest.mark.parametrize("route", ROUTES)
def test_cuda_and_nvml_agree_on_a_card_of_the_budgets_size(viewed, cards, route, known):
    viewed.shares = [share("0", cards.uuids[0] * ("uuid" in known), CARD * ("memory" in known))]
    viewed.start(SHARDGUARD_PLAN=None).allocate(5000)  # a neighbour
    idle, process = viewed.start(), viewed.start(route=route)
    process.allocate(1000)
    idle.cuModuleLoadData(OUT, "image")
    used = 2 * CONTEXT + 1000 + MODULE
    assert by_cuda(process) == (BUDGET, BUDGET - used)
    assert by_nvml(process) == nvidia_smi(viewed, cards)[0] == (BUDGET, used, BUDGET - used)
    process.allocate(BUDGET - used)
    assert nvidia_smi(viewed, cards)[0] == (BUDGET, BUDGET, 0)


def test_so_does_a_program_that_is_linked_with_nvml(viewed, toolchain):
    nvml = build.driver_and_nvml(toolchain.cc) / "libnvidia-ml.so.1"
    viewed.start()
    figures = output(viewed, toolchain.compile("linked_nvml", ["linked_nvml.c"], nvml)).split()
    assert [int(figure) / MIB for figure in figures] == [BUDGET, CONTEXT, BUDGET - CONTEXT] * 2


PYNVML = """
from pynvml import *
nvmlInit()
for version in (None, nvmlMemory_v2):
    memory = nvmlDeviceGetMemoryInfo(nvmlDeviceGetHandleByIndex(0), version)
    print(memory.total >> 20, memory.used >> 20, memory.free >> 20)
print("libcuda" in open("/proc/self/maps").read())
"""


def test_so_does_pynvml_and_no_cuda_is_loaded_for_it(viewed):
    if viewed.toolchain.name != "native":
        pytest.skip("Python is this machine's program")
    viewed.start()
    assert output(viewed, sys.executable, "-c", PYNVML).splitlines() == ["4096 700 3396"] * 2 + ["False"]


def test_the_total_needs_no_context(viewed):
    process = viewed.process()
    process.cuInit(0)
    assert process.cuDeviceTotalMem_v2(OUT, 0) == BUDGET * MIB


def test_a_process_that_asks_nvml_before_it_starts_cuda_is_counted_once(viewed):
    process = viewed.process()
    assert by_nvml(process) == (BUDGET, 0, BUDGET)
    process.start().allocate(100)
    assert by_nvml(process) == (BUDGET, CONTEXT + 100, BUDGET - CONTEXT - 100)


def test_without_a_ledger_a_process_sees_its_own_use(viewed):
    assert by_nvml(viewed.start(SHARDGUARD_LEDGER=None)) == (BUDGET, CONTEXT, BUDGET - CONTEXT)


def test_a_killed_process_no_longer_shows(viewed, cards):
    viewed.start().kill()
    assert nvidia_smi(viewed, cards)[0] == (BUDGET, 0, BUDGET)


def test_free_memory_is_never_more_than_the_card_has_free(viewed, cards):
    process = viewed.start()
    with cards.pretend(1, CARD - CONTEXT - 50):
        assert (by_cuda(process), by_nvml(process)) == ((BUDGET, 50), (BUDGET, BUDGET - 50, 50))


def test_a_step_whose_job_is_past_its_budget_shows_a_full_card(viewed, cards):
    process = viewed.start()
    viewed.start(shares=[share("0", cards.uuids[0], CARD, job=2)]).allocate(BUDGET)
    assert by_nvml(process) == (BUDGET, BUDGET, 0)


def test_a_step_sees_its_own_budget_and_only_as_much_of_it_free_as_the_job_has(viewed, cards):
    viewed.shares = [share("0", cards.uuids[0], CARD, job=2, step=1)]
    batch = viewed.start(step="batch", shares=[share("0", cards.uuids[0], CARD, job=2)])
    process = viewed.start()
    assert by_nvml(process) == (BUDGET, CONTEXT, BUDGET - CONTEXT)
    assert by_nvml(batch) == (2 * BUDGET, 2 * CONTEXT, 2 * BUDGET - 2 * CONTEXT)
    batch.allocate(2 * BUDGET - 2 * CONTEXT - 100)
    assert (by_nvml(process), by_cuda(process)) == ((BUDGET, BUDGET - 100, 100), (BUDGET, 100))


@pytest.mark.parametrize(
    ("names", "totals"),
    [
        pytest.param([("0", "{1}")], [None, 4096, None], id="a UUID beats the id"),
        pytest.param([("{2:.12}", "")], [None, None, 4096], id="an id that is a UUID"),
        pytest.param([("1", "")], [None, 4096, None], id="an index"),
        pytest.param([("2", ""), ("0", "")], [8192, None, 4096], id="two indexes"),
        pytest.param([("2", ""), ("0", ""), ("1", "")], [8192, 12288, 4096], id="every index"),
        pytest.param([("", ""), ("", ""), ("", "")], [4096, 8192, 12288], id="only the step's cards show"),
        pytest.param([("4", ""), ("5", ""), ("7", "")], [4096, 8192, 12288], id="and a container renumbers"),
        pytest.param([("", "")], [None] * 3, id="no name among other cards"),
        pytest.param([("0", "GPU-0123")], [None] * 3, id="a UUID that is not here"),
        pytest.param([("0", "MIG-0123"), ("MIG-4567", ""), ("", "")], [None, None, 12288], id="MIG parents"),
    ],
)
def test_nvml_shrinks_the_steps_cards_and_leaves_the_others_true(viewed, cards, names, totals):
    named = [[name.format(*cards.uuids) for name in pair] for pair in names]
    viewed.shares = [share(*pair, job=shards) for shards, pair in enumerate(named, 1)]
    assert [card[0] for card in nvidia_smi(viewed, cards)] == [total or TRUE_TOTAL for total in totals]


def test_each_cuda_device_has_the_size_of_its_own_share(viewed, cards):
    viewed.shares = [share("0", cards.uuids[0]), share("1", cards.uuids[1], job=2)]
    process = viewed.process(CUDA_VISIBLE_DEVICES="1,0")
    assert [by_cuda(process.start(device), device)[0] for device in (0, 1)] == [2 * BUDGET, BUDGET]


@pytest.mark.parametrize("word", ["", "view=0", "view=", "view=1 view=0", "viewer=1"])
def test_without_view_every_total_is_true(viewed, cards, word):
    viewed.view = False
    settings = {"SHARDGUARD_PLAN": f"{viewed.env()['SHARDGUARD_PLAN']} {word}"}
    process = viewed.start(**settings)
    assert by_cuda(process) == (CARD, BUDGET - CONTEXT)
    assert nvidia_smi(viewed, cards, **settings)[0] == (TRUE_TOTAL, CONTEXT, CARD - CONTEXT)


def test_a_program_that_unsets_the_plan_is_still_held_and_one_that_empties_it_sees_the_true_card(viewed):
    viewed.start()
    unset, emptied = viewed.process(), viewed.process()
    for name in ("SHARDGUARD_PLAN", "SHARDGUARD_LEDGER"):
        unset.run("unsetenv", name)
    assert by_nvml(unset) == (BUDGET, CONTEXT, BUDGET - CONTEXT)
    emptied.run("setenv", "SHARDGUARD_PLAN", "", 1)
    memory = nvml_call(emptied, "nvmlDeviceGetMemoryInfo", nvml_card(emptied), bytes(24))[1]
    assert struct.unpack("3Q", memory)[0] == TRUE_TOTAL * MIB


def test_the_hook_can_ask_for_the_real_card(viewed):
    process = viewed.start()
    assert process.run("shardguard_card", 0) == CARD * MIB
    assert viewed.start(SHARDGUARD_PLAN=None).run("shardguard_card", 0) == 0


@pytest.mark.parametrize("route", ROUTES)
def test_cudas_total_leaves_a_reserve_out_of_which_the_context_comes(viewed, cards, route):
    viewed.reserve_mib, total = 900, BUDGET - 900
    assert nvidia_smi(viewed, cards)[0] == (BUDGET, 0, total)
    process = viewed.start(route=route)
    assert by_cuda(process) == (total, total)
    process.allocate(1000)
    assert by_cuda(process) == (total, total - 1000)
    assert nvidia_smi(viewed, cards)[0] == (BUDGET, CONTEXT + 1000, total - CONTEXT - 1000)
    process.allocate(total - 1000)
    assert by_cuda(process) == (total, 0)
    process.cuModuleLoadData(OUT, "image")
    assert cards.peak() == BUDGET * MIB


def test_another_processs_context_is_not_free_and_the_reserve_can_still_be_allocated(viewed):
    viewed.reserve_mib = 900
    viewed.start()
    process = viewed.start()
    assert by_cuda(process) == (BUDGET - 900, BUDGET - 900 - CONTEXT)
    process.allocate(BUDGET - 2 * CONTEXT)


def test_the_reserve_is_at_most_half_and_a_larger_context_lowers_what_is_free(viewed, cards):
    viewed.reserve_mib, viewed.shares = 900, [share("0", cards.uuids[0], CARD, total=16)]
    assert by_cuda(viewed.start()) == (512, 1024 - CONTEXT)


def test_a_wrong_call_gets_nvidias_own_error(viewed):
    process = viewed.start()
    card = nvml_card(process)
    calls = [("", card, 0), ("", 0, bytes(24)), ("_v2", card, bytes(40))]
    errors = [nvml_call(process, f"nvmlDeviceGetMemoryInfo{v}", *rest)[0] % 2**32 for v, *rest in calls]
    assert errors == [2, 2, 25]
    with pytest.raises(DriverError, match="101,"):
        process.cuDeviceTotalMem_v2(OUT, 7)


def test_a_program_without_nvml_does_not_find_its_functions(viewed):
    process = viewed.process()
    for handle in (RTLD_DEFAULT, process.run("dlopen", 0, os.RTLD_NOW)):
        assert process.dlsym(handle, "nvmlDeviceGetMemoryInfo") == 0
        assert "nvmlDeviceGetMemoryInfo" in process.dlerror()
