"""Contexts and loaded code of real sizes. The job has 4096 MiB of a simulated 16 GiB card."""

import os
import subprocess

import pytest

from tests.guard import ways
from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT, OUT_OF_MEMORY, ROUTES, SUCCESS, RefusedError
from tests.helpers.simgpu import SimulatedGpus

BUDGET, HEADROOM, CONTEXT, MODULE = 4096, 512, 700, 200
STARTS = {"cuDevicePrimaryCtxRetain": (OUT, 0), "cuCtxCreate_v2": (OUT, 0, 0)}


@pytest.fixture
def context_mib():
    return CONTEXT


@pytest.fixture
def card(tmp_path, toolchain, context_mib):
    return SimulatedGpus(tmp_path / "card", context_mib=context_mib, module_mib=MODULE, cc=toolchain.cc)


@pytest.fixture
def exact(tmp_path, toolchain, card):
    job = Job(tmp_path, toolchain, [share("0", card.uuids[0], 16384)], HEADROOM, card.env())
    yield job
    job.end()


def load_code(process):
    return process.cuModuleLoadData(OUT, "image")


def race_to_start(job, count, call="cuDevicePrimaryCtxRetain"):
    """The processes that got a context, of so many that all asked before any had one."""
    racers = [job.process() for _ in range(count)]
    for racer in racers:
        racer.cuInit(0)
        racer.address(call)
        racer.interfere("kernel allocates", milliseconds=30)
    for racer in racers:
        racer.send(racer.address(call), *STARTS[call])
    results = [racer.receive()[0] % 2**32 for racer in racers]
    assert set(results) <= {SUCCESS, OUT_OF_MEMORY}
    return [racer for racer, result in zip(racers, results) if result == SUCCESS]


@pytest.mark.parametrize("context_mib", [200, CONTEXT, 1500])
@pytest.mark.parametrize("route", ROUTES)
def test_a_process_gets_the_budget_less_what_its_context_really_takes(exact, card, context_mib, route):
    process = exact.start(route=route)
    assert process.free_mib() == BUDGET - context_mib
    process.allocate(BUDGET - context_mib - 64)
    assert (process.fill(2), card.peak()) == (64, BUDGET * MIB)


def test_a_framework_at_its_cap_gets_the_drivers_usual_error_and_can_go_on(exact, card):
    process = exact.start()
    with pytest.raises(RefusedError):
        process.allocate(BUDGET - HEADROOM)
    process.allocate(BUDGET - CONTEXT)
    assert process.messages == [
        "shardguard: refused 3.5 GiB on GPU 0: this job's budget there is 4 GiB (1 of 4 shards), "
        "and its processes hold 700 MiB, CUDA contexts included; "
        "it needed at least 4.1 GiB; ask for 2 shards of this GPU"
    ]


@pytest.mark.parametrize("call", STARTS)
@pytest.mark.parametrize(("context_mib", "fitting"), [(CONTEXT, 5), (1024, 4), (200, 12), (2000, 2)])
def test_racing_contexts_never_pass_the_budget_and_leave_room_for_all_that_fit(exact, card, call, fitting):
    """As on a real card, a racer may be refused for the half-made contexts of others."""
    winners = race_to_start(exact, 12, call)
    assert set(card.processes()) == {winner.process.pid for winner in winners} != set()
    for _ in range(12 - len(winners)):
        race_to_start(exact, 1, call)
    assert (len(card.processes()), card.peak() <= BUDGET * MIB) == (fitting, True)


def test_racers_that_then_fill_the_budget_together_reach_it_exactly(exact, card):
    racers = race_to_start(exact, 3)
    for racer in racers:
        racer.start().address("cuMemAlloc_v2")
    for _ in range(BUDGET // 3 // 16):
        for racer in racers:
            racer.send(racer.address("cuMemAlloc_v2"), OUT, 16 * MIB)
        for racer in racers:
            racer.receive()
    racers[0].fill(2)
    assert card.peak() == BUDGET * MIB


@pytest.mark.parametrize("call", STARTS)
def test_a_context_that_does_not_fit_is_refused_and_leaves_nothing(exact, card, call):
    exact.shares = [share("0", card.uuids[0], 4 * 600)]
    process = exact.process()
    process.cuInit(0)
    with pytest.raises(RefusedError):
        getattr(process, call)(*STARTS[call])
    assert (card.peak() <= 600 * MIB, card.used(), process.cuCtxGetCurrent(OUT)) == (True, 0, 0)
    assert "it needed at least 700 MiB" in process.messages[0]
    assert process.fill(200, lambda mib: ways.virtual(process, mib)) == 600


def test_threads_that_start_a_context_that_does_not_fit_are_all_refused(exact, card):
    exact.shares = [share("0", card.uuids[0], 4 * 600)]
    process = exact.process()
    process.cuInit(0)
    process.interfere("cuDevicePrimaryCtxRetain", milliseconds=100)
    thread = process.run("begin_call", process.address("cuDevicePrimaryCtxRetain"), 0, 0)
    process.wait_for_interference()
    with pytest.raises(RefusedError):
        process.start()
    assert (process.run("end_call", thread) % 2**32, card.used()) == (OUT_OF_MEMORY, 0)


def test_each_context_of_a_process_is_charged_and_credited(exact):
    process = exact.start()
    process.allocate(100)
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    load_code(process)
    assert process.free_mib() == BUDGET - 2 * CONTEXT - MODULE - 100
    process.cuCtxDestroy_v2(created)
    assert process.free_mib() == BUDGET - CONTEXT - 100
    load_code(process), process.free_mib()
    process.cuDevicePrimaryCtxReset_v2(0)
    assert exact.start().free_mib() == BUDGET - CONTEXT


@pytest.mark.parametrize("way", [ways.plain, ways.virtual, ways.stream_ordered, ways.array])
def test_code_that_is_loaded_later_is_charged(exact, card, way):
    process = exact.start()
    load_code(process)
    for _ in range(2):
        way(process, 1024)
    load_code(process)
    assert process.fill(32, lambda mib: way(process, mib)) == 928
    assert BUDGET - 32 < card.peak() / MIB <= BUDGET


def test_so_it_is_after_the_budget_was_full_once(exact, card):
    process = exact.start()
    ways.plain(process, BUDGET - CONTEXT)()
    load_code(process)
    assert process.fill(128) == 3072
    assert card.peak() == BUDGET * MIB


def test_so_is_the_code_of_processes_that_have_been_idle_since(exact, card):
    *idle, busy = (exact.start(step=step) for step in "012")
    for process in idle:
        load_code(process)
    busy.allocate(1024)
    assert (busy.fill(2), card.peak()) == (BUDGET - 3 * CONTEXT - 2 * MODULE - 1024, BUDGET * MIB)
    idle[0].kill()
    assert busy.free_mib() == CONTEXT + MODULE


def test_another_steps_code_is_not_charged_to_this_steps_budget(exact, card):
    exact.shares = [share("0", card.uuids[0], 16384, job=3, step=1)]
    load_code(exact.start(step="0"))
    load_code(exact.start(step="1"))
    assert exact.start(step="1").free_mib() == BUDGET - 2 * CONTEXT - MODULE


def test_code_that_is_unloaded_is_credited_before_a_refusal(exact):
    process = exact.start()
    module = load_code(process)
    process.fill(256)
    process.cuModuleUnload(module)
    process.allocate(256)


def test_an_allocation_under_way_does_not_hide_loaded_code(exact):
    process = exact.start()
    load_code(process), process.free_mib()
    process.interfere("kernel allocates", milliseconds=10**6)
    process.begin_allocation(512)
    process.wait_for_interference()
    assert process.free_mib() == BUDGET - CONTEXT - MODULE - 512


def test_threads_that_churn_near_the_budget_end_at_the_starting_balance(exact, card):
    process = exact.start()
    load_code(process)
    process.allocate(2048)
    assert process.run("churn", process.context, 4, exact.toolchain.rounds(500), 100 * MIB, 1) % 2**32 == 0
    process.cuCtxSynchronize()
    assert process.free_mib() == BUDGET - CONTEXT - MODULE - 2048


def test_a_neighbours_memory_is_not_charged(exact, card):
    load_code(exact.start(SHARDGUARD_PLAN=None))
    assert exact.start().free_mib() == BUDGET - CONTEXT


def test_programs_that_fill_the_budget_and_then_load_code_never_pass_it(exact, card):
    processes = [exact.start() for _ in range(4)]
    for process in processes:
        process.fill(64)
    for process in processes:
        with pytest.raises(RefusedError):
            load_code(process)
    assert card.peak() <= BUDGET * MIB


def test_nvml_is_never_asked(exact, card):
    card.set_nvml_faults("hang")
    assert (exact.start().fill(2), card.nvml_calls) == (BUDGET - CONTEXT, 0)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a PID namespace")
def test_a_process_in_another_pid_namespace_shares_the_budget(exact, card):
    if exact.toolchain.name != "native":
        pytest.skip("unshare is this machine's program")
    command = ["/usr/bin/unshare", "--pid", "--fork", card.take_gpu_memory, "--hold", "100"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = exact.start()
    with subprocess.Popen(command, env=exact.env(), **pipes) as inside:
        inside.stdout.readline(), inside.stdout.readline()
        assert process.free_mib() == BUDGET - 2 * CONTEXT - 100
