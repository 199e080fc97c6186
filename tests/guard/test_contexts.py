"""What a context costs, and what ends with it."""

import pytest

from shardguard.plan import Plan
from tests.guard import ways
from tests.guard.job import ROOM, share
from tests.guard.probe import MIB, OUT, ROUTES, UNKNOWN, DriverError, RefusedError

CREATIONS = {
    "cuCtxCreate": (OUT, 0, 0),
    "cuCtxCreate_v2": (OUT, 0, 0),
    "cuCtxCreate_v3": (OUT, 0, 0, 0, 0),
    "cuCtxCreate_v4": (OUT, 0, 0, 0),
}


def take_32_mib_each_way(process):
    for way in ways.WAYS:
        way(process, 32)
    return 32 * len(ways.OUTSIDE_CONTEXT)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("create", CREATIONS)
def test_contexts_alone_cannot_pass_the_budget(job, create, route):
    process = job.process(route)
    process.cuInit(0)
    assert process.fill(128, lambda _: getattr(process, create)(*CREATIONS[create])) == 1024
    assert "its processes hold 1 GiB, CUDA contexts included" in process.messages[0]


def test_a_primary_context_that_does_not_fit_is_refused_until_it_does(job, gpus):
    first, second = job.start(), job.process()
    free = ways.plain(first, ROOM - 64)
    with pytest.raises(RefusedError):
        second.start()
    assert list(gpus.processes()) == [first.process.pid]
    free()
    assert second.start().free_mib() == ROOM - 128


@pytest.mark.parametrize("release", ["cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2"])
def test_the_primary_context_is_charged_once_and_ends_with_its_last_user(job, gpus, release):
    process, observer = job.start().start(), job.start()
    survives = take_32_mib_each_way(process)
    getattr(process, release)(0)
    assert observer.free_mib() == ROOM - 128 - 32 * len(ways.WAYS)
    getattr(process, release)(0)
    assert (observer.free_mib(), gpus.used()) == (ROOM - survives, (128 + survives) * MIB)


@pytest.mark.parametrize("reset", ["cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"])
def test_a_reset_gives_back_that_contexts_memory_and_no_others(job, reset):
    process = job.start(1)
    process.allocate(1000)
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    process.allocate(100)
    survives = take_32_mib_each_way(process.start(0))
    getattr(process, reset)(0)
    process.cuCtxSetCurrent(created)
    assert process.free_mib() == ROOM - 100 - survives
    assert process.start(0).free_mib() == ROOM - 128 - 100 - survives
    assert process.start(1).free_mib() == 4096 - 128 - 1000


@pytest.mark.parametrize("destroy", ["cuCtxDestroy", "cuCtxDestroy_v2", "cuCtxDetach"])
def test_a_destroyed_context_gives_back_its_memory_and_no_others(job, destroy):
    process = job.start()
    process.allocate(100)
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    survives = take_32_mib_each_way(process)
    getattr(process, destroy)(created)
    assert process.free_mib() == ROOM - 100 - survives


def test_an_attached_context_ends_when_its_last_user_detaches(job):
    process = job.start()
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    ways.managed(process, 100)
    process.cuCtxAttach(OUT, 0)
    process.cuCtxDetach(created)
    assert process.free_mib() == ROOM - 128 - 100
    process.cuCtxDetach(created)
    assert process.free_mib() == ROOM


def test_a_context_with_thousands_of_allocations_gives_back_every_one(job):
    process = job.start()
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    for i in range(2048):
        process.cuCtxSetCurrent(created if i % 4 else process.context)
        process.cuMemAlloc_v2(OUT, 65536)
    process.cuCtxDestroy_v2(created)
    process.cuCtxSetCurrent(process.context)
    assert process.free_mib() == ROOM - 32


def test_a_primary_context_that_the_driver_started_itself_is_charged_at_its_first_use(job):
    process = job.process()
    process.cuInit(0)
    context = process.call(process.unguarded("cuDevicePrimaryCtxRetain"), OUT, 0)[1]
    process.cuCtxSetCurrent(int.from_bytes(context, "little"))
    assert process.fill(128) == ROOM


@pytest.mark.parametrize(
    ("call", "arguments"), [("cuDevicePrimaryCtxRetain", (OUT, 0)), ("cuCtxCreate_v2", (OUT, 0, 0))]
)
def test_a_context_that_fails_to_start_costs_nothing(job, call, arguments):
    process = job.process()
    process.cuInit(0)
    process.interfere(call, result=UNKNOWN)
    with pytest.raises(DriverError):
        getattr(process, call)(*arguments)
    assert job.start().free_mib() == ROOM


def test_threads_that_start_the_primary_context_together_pay_once(job):
    job.start().allocate(ROOM - 128)
    process = job.process()
    process.cuInit(0)
    process.interfere("kernel allocates", milliseconds=200)
    thread = process.run("begin_call", process.address("cuDevicePrimaryCtxRetain"), 0, 0)
    process.wait_for_interference()
    process.start()
    assert process.run("end_call", thread) % 2**32 == 0
    assert (process.free_mib(), process.messages) == (0, [])


@pytest.mark.parametrize(("total", "procs"), [(4, 1), (16, 1), (4, 2), (2, 4)])
def test_every_process_fits_at_its_cap_where_its_context_fits_the_headroom(job, total, procs):
    job.shares = [share(memory_mib=4096, total=total, procs=procs)]
    cap = Plan.decode(job.env()["SHARDGUARD_PLAN"]).smallest_cap()
    processes = [job.start() for _ in range(procs)]
    for process in processes:
        process.cuMemAlloc_v2(OUT, cap.size)
    assert processes[0].free_mib() == 0
