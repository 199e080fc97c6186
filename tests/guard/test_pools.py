"""Stream-ordered pools and graphs, whose memory the driver takes and gives back in its own time."""

import pytest

from tests.guard import ways
from tests.guard.job import ROOM
from tests.guard.probe import MIB, OUT, DriverError, RefusedError
from tests.guard.ways import keep_everything, located
from tests.helpers.quick import QUICK

PER_THREAD_STREAM = 2


def default_pool(process, device=0):
    return process.cuDeviceGetDefaultMemPool(OUT, device)


def test_a_pool_is_charged_for_what_it_reserves(job):
    process = job.start()
    for _ in range(3):
        process.cuMemAllocAsync(OUT, 100, 0)
    assert process.free_mib() == ROOM - 32


@pytest.mark.parametrize(
    "wait",
    [
        "cuCtxSynchronize",
        "cuCtxSynchronize_v2",
        "cuEventSynchronize",
        "cuStreamSynchronize",
        "cuStreamSynchronize_ptsz",
    ],
)
def test_freed_memory_reaches_other_processes_at_a_synchronisation(job, wait):
    first, second = job.start(), job.start()
    first.cuMemFreeAsync(first.cuMemAllocAsync(OUT, 512 * MIB, 0), 0)
    assert second.free_mib() == ROOM - 128 - 512
    getattr(first, wait)(0)
    assert second.free_mib() == ROOM - 128


def test_what_a_pool_keeps_stays_charged_until_it_is_trimmed(job):
    first, second = job.start(), job.start()
    keep_everything(first, default_pool(first))
    ways.stream_ordered(first, 512)()
    assert second.free_mib() == ROOM - 128 - 512
    first.cuMemPoolTrimTo(default_pool(first), 128 * MIB)
    assert second.free_mib() == ROOM - 128 - 128


def test_a_pool_reuses_its_own_memory_when_the_budget_is_spent(job, gpus):
    process = job.start()
    for _ in range(5):
        process.cuMemFreeAsync(process.cuMemAllocAsync(OUT, ROOM * MIB, 0), 0)
    assert (gpus.peak(), process.messages) == (1024 * MIB, [])


@pytest.mark.parametrize("way", [ways.plain, ways.virtual, ways.own_pool])
def test_pools_are_trimmed_before_anything_is_refused(job, gpus, way):
    process = job.start()
    keep_everything(process, default_pool(process))
    ways.stream_ordered(process, 768)()
    way(process, ROOM)
    assert (gpus.peak(), process.messages) == (1024 * MIB, [])


def test_a_pool_that_cannot_reuse_another_streams_memory_never_passes_the_budget(job, gpus):
    process = job.start()
    one, another = process.cuStreamCreate(OUT, 1), process.cuStreamCreate(OUT, 1)
    process.cuMemFreeAsync(process.cuMemAllocAsync(OUT, 512 * MIB, one), one)
    process.cuMemAllocAsync(OUT, 256 * MIB, another)
    assert process.free_mib() == ROOM - 768
    with pytest.raises(RefusedError):
        process.cuMemAllocAsync(OUT, 256 * MIB, another)
    assert (process.free_mib(), gpus.peak()) == (ROOM - 768, 1024 * MIB)


def test_a_destroyed_pool_is_charged_until_its_last_allocation_is_freed(job, gpus):
    process = job.start()
    pool = process.cuMemPoolCreate(OUT, located())
    addresses = [process.cuMemAllocFromPoolAsync(OUT, 256 * MIB, pool, 0) for _ in range(2)]
    process.cuMemPoolDestroy(pool)
    for address, held in zip(addresses, (512, 0)):
        process.cuMemFreeAsync(address, 0)
        process.cuCtxSynchronize()
        assert (process.free_mib(), gpus.used()) == (ROOM - held, (128 + held) * MIB)


def test_a_pool_that_could_not_be_destroyed_is_still_counted(job):
    process = job.start()
    ways.stream_ordered(process, 64)
    with pytest.raises(DriverError):
        process.cuMemPoolDestroy(default_pool(process))
    assert process.fill(64, lambda mib: ways.stream_ordered(process, mib)) == ROOM - 64


def test_the_pool_that_a_program_made_current_is_the_one_measured(job):
    process = job.start()
    process.cuDeviceSetMemPool(0, process.cuMemPoolCreate(OUT, located()))
    assert process.fill(128, lambda mib: ways.stream_ordered(process, mib)) == ROOM


@pytest.mark.parametrize("named_by", ["its stream", "its default pool", "a pool of its own"])
def test_memory_on_another_gpu_than_the_current_one_is_charged_there(job, named_by):
    process = job.start(1)
    stream, pools = process.cuStreamCreate(OUT, 1), {"its default pool": default_pool(process, 1)}
    pools["a pool of its own"] = process.cuMemPoolCreate(OUT, located(index=1))
    process.start(0)
    if named_by in pools:
        process.cuMemAllocFromPoolAsync(OUT, 2048 * MIB, pools[named_by], 0)
    else:
        process.cuMemAllocAsync(OUT, 2048 * MIB, stream)
    assert process.free_mib() == ROOM
    assert process.start(1).free_mib() == 4096 - 128 - 2048


@pytest.mark.parametrize("allocate", ["cuMemAllocAsync", "cuMemAllocAsync_ptsz"])
def test_a_graphs_memory_is_charged_from_its_launch(job, allocate):
    first, second = job.start(), job.start()
    first.cuStreamBeginCapture_v2(PER_THREAD_STREAM, 0)
    getattr(first, allocate)(OUT, 512 * MIB, 0 if allocate.endswith("_ptsz") else PER_THREAD_STREAM)
    graph = first.cuGraphInstantiateWithFlags(OUT, first.cuStreamEndCapture(PER_THREAD_STREAM, OUT), 0)
    assert second.free_mib() == ROOM - 128
    first.cuGraphLaunch(graph, 0)
    assert second.free_mib() == ROOM - 128 - 512
    first.cuDeviceGraphMemTrim(0)
    assert second.free_mib() == ROOM - 128


def test_a_launch_whose_memory_no_longer_fits_is_refused(job):
    process = job.start()
    stream = process.cuStreamCreate(OUT, 1)
    process.cuStreamBeginCapture_v2(stream, 0)
    process.cuMemAllocAsync(OUT, 512 * MIB, stream)
    graph = process.cuGraphInstantiateWithFlags(OUT, process.cuStreamEndCapture(stream, OUT), 0)
    process.allocate(512)
    with pytest.raises(RefusedError):
        process.cuGraphLaunch(graph, stream)
    assert process.free_mib() == ROOM - 512


def test_many_cycles_of_every_kind_on_four_threads_end_at_the_starting_balance(job, gpus):
    """https://github.com/Project-HAMi/HAMi-core/issues/96: the balance drifts."""
    process = job.start()
    rounds = job.toolchain.rounds(2_500 if QUICK else 25_000)
    assert process.run("churn", process.context, 4, rounds, 60_000, 1) % 2**32 == 0
    assert (process.free_mib(), gpus.used()) == (ROOM, 128 * MIB)


def test_threads_that_churn_at_the_limit_end_at_the_starting_balance(job, gpus):
    process = job.start()
    assert process.run("churn", process.context, 4, job.toolchain.rounds(4000), 150 * MIB, 2) % 2**32 == 0
    assert (process.free_mib(), gpus.used(), len(process.messages)) == (ROOM, 128 * MIB, 1)
