"""Contexts and loaded code are charged by NVML's figures. The job has 4096 MiB of a simulated 16 GiB card."""

import os
import signal
import subprocess

import pytest

from tests.guard import ways
from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT, OUT_OF_MEMORY, ROUTES, STOP, SUCCESS, RefusedError
from tests.simgpu import SimulatedGpus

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


def stopped_in_its_start(job):
    process = job.process()
    process.cuInit(0)
    process.interfere("cuDevicePrimaryCtxRetain", result=STOP)
    process.send(process.address("cuDevicePrimaryCtxRetain"), OUT, 0)
    process.wait_until_stopped()
    return process


def race_to_start(job, count, call="cuDevicePrimaryCtxRetain"):
    """The processes that got a context, of so many that all asked before any had one."""
    racers = [job.process() for _ in range(count)]
    for racer in racers:
        racer.cuInit(0)
        racer.address(call)
        racer.interfere(call, milliseconds=30)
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
        "and its processes hold 700 MiB, counting 700 MiB for each CUDA context; "
        "it needed at least 4.1 GiB; ask for 2 shards of this GPU"
    ]


@pytest.mark.parametrize("call", STARTS)
@pytest.mark.parametrize(("context_mib", "fitting"), [(CONTEXT, 5), (1024, 4), (200, 12)])
def test_racing_contexts_never_pass_the_budget_and_all_that_fit_are_made(exact, card, call, fitting):
    winners = race_to_start(exact, 12, call)
    assert (len(winners), len(card.processes())) == (fitting, fitting)
    assert card.peak() <= BUDGET * MIB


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


def test_contexts_of_more_than_twice_the_headroom_end_within_the_budget(exact, card):
    """Until they are measured they may pass it."""
    exact.headroom_mib = 128
    winners = race_to_start(exact, 12)
    assert set(card.processes()) == {winner.process.pid for winner in winners}
    assert 0 < card.used() <= BUDGET * MIB


@pytest.mark.parametrize("call", STARTS)
def test_a_context_that_turns_out_not_to_fit_is_destroyed_and_refused(exact, card, call):
    exact.shares = [share("0", card.uuids[0], 4 * 600)]
    process = exact.process()
    process.cuInit(0)
    for peak in (CONTEXT * MIB, 0):  # the second time, its size is known
        with pytest.raises(RefusedError):
            getattr(process, call)(*STARTS[call])
        assert (card.peak(), card.used(), process.cuCtxGetCurrent(OUT)) == (peak, 0, 0)
        card.reset_peaks()
    assert "refused 700 MiB for a CUDA context" in process.messages[0]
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


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
@pytest.mark.parametrize("asks", ["for memory", "what is free"])
def test_nobody_is_refused_for_a_guess_at_another_context(exact, ending, asks):
    """The guess is 1024 MiB, and the request fits only beside the real 700."""
    slow, quick, wanted = stopped_in_its_start(exact), exact.start(), (BUDGET - 2 * CONTEXT) * MIB
    call = ("cuMemAlloc_v2", OUT, wanted) if asks == "for memory" else ("cuMemGetInfo_v2", OUT, 0)
    quick.send(quick.address(call[0]), *call[1:])
    quick.wait_until_napping()
    slow.process.send_signal(ending)
    result, answer = quick.receive()
    assert result % 2**32 == SUCCESS
    assert asks == "for memory" or int.from_bytes(answer, "little") >= wanted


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
def test_code_that_is_loaded_later_is_charged_as_the_job_nears_its_budget(exact, card, way):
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


def test_so_it_is_before_an_allocation_in_a_graph_is_refused(exact):
    idle, process = exact.start(), exact.start()
    module = load_code(idle)
    process.free_mib()
    idle.cuModuleUnload(module)
    stream = process.cuStreamCreate(OUT, 0)
    process.cuStreamBeginCapture_v2(stream, 0)
    process.cuMemAllocAsync(OUT, (BUDGET - 2 * CONTEXT) * MIB, stream)


def test_an_allocation_under_way_does_not_hide_loaded_code(exact):
    process = exact.start()
    load_code(process), process.free_mib()
    process.interfere("cuMemAlloc", milliseconds=10**6)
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


@pytest.mark.parametrize("held_mib", [0, 3000], ids=["far from the budget", "near it"])
def test_a_loop_that_frees_what_it_takes_never_asks_nvml(exact, card, held_mib):
    process = exact.start()
    process.allocate(held_mib or 2)
    calls = process.address("cuMemAlloc_v2"), process.address("cuMemFree_v2")
    before = card.nvml_calls
    assert process.run("cycle", *calls, 16 * MIB, 2000) == 2000
    assert card.nvml_calls == before > 0


def test_filling_the_budget_asks_nvml_only_now_and_then(exact, card):
    process = exact.start()
    assert process.fill(2) == BUDGET - CONTEXT
    assert card.nvml_calls < 60


@pytest.mark.parametrize("fault", ["absent", "init", "lost", "use_unknown", "host_pids"])
def test_the_flat_headroom_stands_where_nvml_cannot_tell(exact, card, fault):
    if fault == "absent":
        (card.folder / "libnvidia-ml.so.1").write_text("")  # a machine's own must not take its place
    else:
        card.set_nvml_faults(fault)
    first, second = exact.start(), exact.start()
    load_code(first)
    assert (second.fill(256), first.dlerror(), first.messages) == (BUDGET - 2 * HEADROOM, None, [])


def test_so_it_does_where_a_host_process_has_this_ones_id_in_its_namespace(exact, card):
    process = exact.process()
    card.set_nvml_faults("host_pids")
    with card.pretend(process.process.pid, 3000):
        assert process.start().fill(256) == BUDGET - HEADROOM


@pytest.mark.skipif(os.getuid() != 0, reason="only root can make a PID namespace")
def test_the_id_of_a_process_in_another_namespace_is_not_looked_up(exact, card):
    """It is process 1 there. Here, that is another's id."""
    if exact.toolchain.name != "native":
        pytest.skip("unshare is this machine's program")
    command = ["/usr/bin/unshare", "--pid", "--fork", card.take_gpu_memory, "--hold", "100"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = exact.start()
    with subprocess.Popen(command, env=exact.env(), **pipes) as inside:
        inside.stdout.readline(), inside.stdout.readline()
        card.set_nvml_faults("host_pids")
        with card.pretend(1, 3000):
            assert process.free_mib() == BUDGET - 2 * CONTEXT - 100


def test_an_nvml_that_fails_later_leaves_the_last_charges(exact, card):
    process = exact.start()
    load_code(process), process.free_mib()
    card.set_nvml_faults("lost")
    assert process.fill(4) == BUDGET - CONTEXT - MODULE


def test_an_nvml_that_recovers_corrects_the_flat_charge(exact, card):
    first = exact.start()
    card.set_nvml_faults("use_unknown")
    second = exact.start()
    card.set_nvml_faults()
    assert second.free_mib() == first.free_mib() == BUDGET - 2 * CONTEXT


def test_a_thread_that_hangs_in_nvml_holds_no_other_thread_up(exact, card):
    process = exact.start()
    card.set_nvml_faults("hang")
    before = card.nvml_calls
    thread = process.begin_allocation(3000)
    process.wait_until(lambda: card.nvml_calls > before)
    ways.plain(process, 256)()
    card.set_nvml_faults()
    assert process.run("end_call", thread) % 2**32 == SUCCESS


def test_a_process_on_a_new_ledger_is_told_of_an_idle_one_on_the_old(exact):
    """As when state_dir is removed under a job, and its next step makes the folder anew."""
    idle = exact.start()
    exact.ledger.unlink()
    exact.ledger.touch()
    assert exact.start().messages == [
        "shardguard: the job's ledger was removed and made anew; "
        f"what process {idle.process.pid} holds on GPU 0 is not counted until it next allocates or frees"
    ]


def test_another_jobs_removed_ledger_is_not_mentioned(exact, tmp_path):
    (tmp_path / "other").touch()
    exact.start(SHARDGUARD_LEDGER=tmp_path / "other")
    (tmp_path / "other").unlink()
    assert exact.start().messages == []
