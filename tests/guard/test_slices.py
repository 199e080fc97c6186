"""The time slices that reach the simulated kernel driver. It schedules nothing by them."""

import signal
import struct
import time

import pytest

from tests.guard.job import CHANNELS, ROOM
from tests.guard.kernel import Client
from tests.guard.probe import OUT, ROUTES
from tests.guard.toolchain import WAITS

USUAL = 2048  # libcuda's own


@pytest.fixture
def sliced(job, other_gpus):
    """The job's GPUs. Their contexts have channels, and the job has time slices."""
    job.slices = [3072, 6144]
    return other_gpus(channel_mib=9)


def next_second():
    """The library's clock is the kernel's coarse one."""
    time.sleep(1.05 - time.time() % 1)


def slices(sliced, *processes, gpu=0):
    return [sliced.slices(gpu)[process.process.pid] for process in processes]


def test_the_contexts_of_one_process_divide_each_gpus_slice_at_once(job, sliced):
    process = job.start()
    process.cuDevicePrimaryCtxRetain(OUT, 1)
    second, _ = process.cuCtxCreate_v2(OUT, 0, 0), process.cuCtxCreate_v2(OUT, 0, 0)
    assert (slices(sliced, process), slices(sliced, process, gpu=1)) == ([[1024] * 3], [[6144]])
    process.cuCtxDestroy_v2(second)
    assert slices(sliced, process) == [[1536] * 2]
    process.cuDevicePrimaryCtxReset_v2(0)
    assert (slices(sliced, process), slices(sliced, process, gpu=1)) == ([[3072]], [[6144]])


def test_each_way_to_wait_for_the_gpu_renews_the_slice_and_a_launch_does_not(job, sliced):
    job.slices, job.shares = [8192], [job.shares[0].changed(memory=16 << 30)]
    launcher, allocator, *waiters = (job.start() for _ in range(len(WAITS) + 2))
    job.start()
    before, due = slices(sliced, launcher, allocator, *waiters), [8192 // (len(WAITS) + 3)]
    assert due not in before
    next_second()
    launcher.cuLaunchKernel(), allocator.allocate(2)
    for wait, process in zip(WAITS, waiters):
        getattr(process, wait.symbol)(0, 0, 0)
    assert slices(sliced, launcher, allocator, *waiters) == [before[0], *[due] * (len(WAITS) + 1)]


@pytest.mark.parametrize("name", ["cuStreamSynchronize", "cuMemcpyDtoH"])
def test_so_does_a_wait_in_a_program_with_a_default_stream_for_each_thread(job, sliced, name):
    process, _ = job.start(), job.start()
    wait = process.proc_address(name, 12000, flags=2)[1]
    assert wait != process.proc_address(name, 12000)[1]
    next_second()
    process.call(wait, 0, 0, 0)
    assert slices(sliced, process) == [[1536]]


def test_a_signal_handler_may_wait_for_the_gpu_while_its_thread_is_in_the_library(job, sliced):
    process = job.start()
    process.fill()
    process.run("sysv_signal", signal.SIGSEGV, process.address("cuEventQuery"))  # a handler for one signal
    next_second()
    process.send(process.dlsym(0, "shardguard_refusal"), 8, 512)  # it writes to that address under the lock
    assert process.process.wait(20) == -signal.SIGSEGV


@pytest.mark.parametrize("route", ROUTES[1:])
def test_the_waits_are_hooked_only_with_slices(job, sliced, route):
    def hooked():
        process = job.process(route)
        return [wait for wait in WAITS if process.address(wait.symbol) != process.unguarded(wait.symbol)]

    assert hooked() == WAITS
    job.slices = ()
    assert hooked() == []


def test_a_stopped_process_keeps_its_part_and_one_that_executes_another_program_does_not(job, sliced):
    first, stopped, replaced = job.start(), job.start(), job.start()
    stopped.process.send_signal(signal.SIGSTOP)
    replaced.send(replaced.own("become_cat"))
    replaced.wait_until(lambda: replaced.process.pid not in sliced.slices())
    next_second()
    first.cuCtxSynchronize()
    assert slices(sliced, first) == [[1536]]


def test_the_kernel_hears_only_of_changes(job, sliced):
    """Setting a slice may force the context off the GPU."""
    process = job.start()
    for _ in range(2):
        next_second()
        process.cuCtxSynchronize(), process.allocate(2)
    assert sliced.slices_set() == 2  # libcuda's, and the library's


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", USUAL),
        ("slices=0,4096", USUAL),
        ("slices=,4096", USUAL),
        ("slices=100x", USUAL),
        ("slices=-1", USUAL),
        ("slices=" + "9" * 30, USUAL),
        ("slices=1", 512),
        (f"slices={1 << 32}", 8192),
    ],
)
def test_no_plan_gives_a_slice_of_0_or_a_long_one(job, sliced, words, expected):
    job.slices = ()
    process = job.start(SHARDGUARD_PLAN=f"{words} {job.env()['SHARDGUARD_PLAN']}")
    assert slices(sliced, process) == [[expected]]
    assert process.run("shardguard_slice", 0) == (0 if expected == USUAL else expected)


@pytest.mark.parametrize(("how", "kept"), [("only_usual", [USUAL]), ("refused", []), ("mps", [])])
def test_a_driver_that_takes_no_slice_runs_the_program_as_without_one(job, sliced, how, kept):
    sliced.set_slicing(how)
    process = job.start()
    assert process.fill(2) == ROOM - CHANNELS
    assert slices(sliced, process) == [kept]
    assert [line for line in process.messages if "refused 2 MiB" not in line] == []


def test_a_programs_own_slice_is_replaced_and_its_context_counts_once(job, sliced):
    process = job.process()
    client = Client(process)
    group, memory = client.make(client.device, 0xA06C), client.allocate(2)

    def set_slice(handle, size=8):
        process.run("memmove", client.parameters, struct.pack("Q", 1_000_000), 8)
        call = struct.pack("4IQ2I", client.handle, handle, 0xA06C0103, 0, client.parameters, size, 0)
        return struct.unpack("28xI", client.send(0x2A, call))[0]

    assert set_slice(group, size=4) and set_slice(memory) and slices(sliced, process) == [[]]
    assert set_slice(group) == set_slice(group) == 0
    assert slices(sliced, process) == [[3072]]
    client.free(client.handle)
    assert slices(sliced, job.start()) == [[3072]]


def test_the_division_survives_a_damaged_ledger_and_needs_none(job, sliced):
    first, second = job.start(), job.start()
    with job.ledger.open("r+b") as file:
        file.write(b"\xff" * job.ledger.stat().st_size)
    for _ in range(2):
        next_second()
        first.cuCtxSynchronize(), second.cuCtxSynchronize()
    assert slices(sliced, first, second, job.start(SHARDGUARD_LEDGER=None)) == [[1536], [1536], [3072]]


def test_threads_that_make_contexts_together_leave_each_its_part(job, sliced):
    process = job.start()
    create = process.address("cuCtxCreate_v2")
    for call in [process.run("begin_call", create, 0, 0) for _ in range(5)]:
        assert process.run("end_call", call) % 2**32 == 0
    assert slices(sliced, process) == [[512] * 6]
