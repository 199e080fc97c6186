"""Managed memory, which the kernel driver is not asked for. The job has 1024 and 4096 MiB of two GPUs."""

import pytest

from tests.guard import ways
from tests.guard.job import ROOM
from tests.guard.probe import MIB, OUT, ROUTES
from tests.guard.ways import DEVICE, HOST, LOCALITY_DOMAIN, MANAGED, NOWHERE, located

POOLS = {
    "the default one": lambda process, *at: process.cuMemGetDefaultMemPool(OUT, located(*at)[8:16], MANAGED),
    "the current one": lambda process, *at: process.cuMemGetMemPool(OUT, located(*at)[8:16], MANAGED),
    "its own": lambda process, *at: process.cuMemPoolCreate(OUT, located(*at, type=MANAGED)),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("place", [DEVICE, NOWHERE])
@pytest.mark.parametrize("pool", POOLS)
def test_a_managed_pool_stops_at_the_budget_and_gives_it_back(job, gpus, pool, place, route):
    process, addresses = job.start(route=route), []
    handle = POOLS[pool](process, place)
    allocate = process.cuMemAllocFromPoolAsync_ptsz if place else process.cuMemAllocFromPoolAsync
    assert process.fill(128, lambda mib: addresses.append(allocate(OUT, mib * MIB, handle, 0))) == ROOM
    assert gpus.peak() == 1024 * MIB
    process.cuMemFree_v2(addresses.pop())
    for address in addresses:
        (process.cuMemFreeAsync_ptsz if place else process.cuMemFreeAsync)(address, 0)
    assert job.held_mib() == 128


@pytest.mark.parametrize("place", [DEVICE, NOWHERE])
@pytest.mark.parametrize("pool", POOLS)
def test_what_a_pool_keeps_by_its_release_threshold_stays_charged_until_it_is_trimmed(job, gpus, pool, place):
    process = job.start()
    handle = POOLS[pool](process, place)
    process.call(process.address("cuMemPoolSetAttribute"), handle, 4, b"\xff" * 8)
    for _ in range(2):
        process.cuMemFreeAsync(process.cuMemAllocFromPoolAsync(OUT, ROOM * MIB, handle, 0), 0)
        assert process.fill(2048, lambda mib: process.cuMemAllocFromPoolAsync(OUT, mib * MIB, handle, 0)) == 0
        POOLS[pool](process, place)
        assert process.fill() == 0
    process.cuMemPoolTrimTo(handle, 0)
    assert process.fill() == 0
    process.cuCtxSynchronize()
    process.cuMemPoolTrimTo(handle, 0)
    assert process.fill() == ROOM
    assert gpus.peak() == 1024 * MIB


@pytest.mark.parametrize("location", [(DEVICE, 1), (LOCALITY_DOMAIN, 2 << 8 | 1)])
def test_it_is_charged_to_the_gpu_of_its_location(job, location):
    process = job.start(0)
    pool = POOLS["its own"](process, *location)
    assert process.fill(512, lambda mib: process.cuMemAllocFromPoolAsync(OUT, mib * MIB, pool, 0)) == 4096
    assert process.free_mib() == ROOM


def test_one_on_the_host_is_not_charged(job):
    process = job.start()
    process.cuMemAllocFromPoolAsync(OUT, 2048 * MIB, POOLS["its own"](process, HOST), 0)
    assert process.free_mib() == ROOM


def test_its_memory_outlives_the_context_and_the_pool(job):
    process = job.start()
    pool = POOLS["its own"](process, DEVICE)
    address = process.cuMemAllocFromPoolAsync(OUT, 256 * MIB, pool, 0)
    process.cuMemPoolDestroy(pool)
    process.cuDevicePrimaryCtxReset_v2(0)
    assert job.held_mib() == 256
    process.cuMemFree_v2(address)
    assert job.held_mib() == 0


@pytest.mark.parametrize("free", ["cuMemFree_v2", "cuMemFreeAsync"])
def test_an_address_that_is_unknown_is_freed_by_the_driver(job, gpus, free):
    """https://github.com/Project-HAMi/HAMi-core/pull/217: an unknown address is not freed."""
    process = job.start()
    ways.managed(process, 100)
    address = int.from_bytes(
        process.call(process.unguarded("cuMemAllocManaged"), OUT, 64 * MIB, 1)[1], "little"
    )
    assert (gpus.used() / MIB, job.held_mib()) == (128 + 164, 128 + 100)
    getattr(process, free)(address, 0)
    assert gpus.used() / MIB == job.held_mib() == 128 + 100


def test_an_address_that_comes_again_ends_the_holding_of_its_earlier_use(job):
    process = job.start()
    first = process.cuMemAllocManaged(OUT, 64 * MIB, 1)
    process.call(process.unguarded("cuMemFree_v2"), first)  # as another thread does, before it settles up
    if process.cuMemAllocManaged(OUT, 64 * MIB, 1) != first:
        assert job.toolchain.name != "native"
        pytest.skip("this toolchain's mmap does not reuse an address at once")
    assert process.free_mib() == ROOM - 64
