"""What is charged to the budget, and when it comes back. The job has 1024 MiB, and a context costs 128."""

import pytest

from tests.guard import ways
from tests.guard.job import ROOM
from tests.guard.probe import (
    INVALID_CONTEXT,
    INVALID_VALUE,
    MIB,
    OUT,
    ROUTES,
    UNKNOWN,
    DriverError,
    RefusedError,
)
from tests.guard.ways import HOST, HOST_NUMA, WAYS, located


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_allocate_stops_at_the_budget_and_gives_it_back(job, gpus, way, route):
    process, frees = job.start(route=route), []
    assert process.fill(128, lambda mib: frees.append(way(process, mib))) == ROOM
    assert gpus.peak() == 1024 * MIB
    assert process.free_mib() == 0
    for free in frees:
        free()
    assert job.start().free_mib() == ROOM - 128
    assert gpus.used() == 2 * 128 * MIB


def test_the_first_refusal_tells_the_budget_and_later_ones_are_silent(job):
    process = job.start()
    assert process.fill(256) == 768
    assert process.fill(200) == 0
    assert process.messages == [
        "shardguard: refused 256 MiB on GPU 0: this job's budget there is 1 GiB (1 of 4 shards), "
        "and its processes hold 896 MiB, CUDA contexts included; "
        "it needed at least 1.1 GiB; ask for 2 shards of this GPU"
    ]


def test_a_process_within_its_budget_hears_nothing(job):
    process = job.start()
    process.allocate(ROOM)
    assert process.messages == []


def test_free_memory_is_what_is_left_of_the_budget_and_totals_stay_true(job):
    """https://github.com/Project-HAMi/HAMi-core/issues/181: totals disagree, and free memory underflows."""
    process = job.start()
    process.allocate(100)
    assert process.cuMemGetInfo_v2(OUT, OUT) == [(ROOM - 100) * MIB, 4096 * MIB]
    assert process.cuDeviceTotalMem_v2(OUT, 0) == 4096 * MIB
    assert process.cuMemGetInfo_v2(0, OUT) == 4096 * MIB


def test_free_memory_is_never_more_than_the_card_has(job):
    job.start(SHARDGUARD_PLAN=None).allocate(4000 - 2 * 128)
    assert job.start().free_mib() == 96


def test_all_that_is_reported_free_can_be_had_in_one_piece(job):
    process = job.start()
    process.cuMemAlloc_v2(OUT, 1000)
    process.allocate(process.free_mib())
    assert process.free_mib() == 0


@pytest.mark.parametrize(("size", "count"), [(MIB, 896), (MIB + 1, 448), (3 * MIB, 224)])
def test_an_allocation_of_more_than_a_mebibyte_costs_whole_pages(job, size, count):
    process = job.start()
    assert process.fill(1, lambda _: process.cuMemAlloc_v2(OUT, size)) == count


def test_a_wider_pitch_than_usual_is_charged_as_the_driver_chose_it(job, gpus):
    process = job.start()
    rows = 300 * MIB // 1024
    assert process.fill(300, lambda _: process.cuMemAllocPitch_v2(OUT, OUT, 16, rows, 16)) == 600
    assert (process.free_mib(), gpus.used()) == (ROOM - 600, (128 + 600) * MIB)


def test_virtual_memory_is_held_until_its_last_handle_and_its_last_mapping_go(job, gpus):
    process, size = job.start(), 256 * MIB
    handle = process.cuMemCreate(OUT, size, located(), 0)
    address = process.cuMemAddressReserve(OUT, 2 * size, 0, 0, 0)
    for step in (
        lambda: process.cuMemMap(address, size, 0, handle, 0),
        lambda: process.cuMemMap(address + size, size, 0, handle, 0),
        lambda: process.cuMemRelease(handle),
        lambda: process.cuMemUnmap(address, size),
        lambda: process.cuMemRetainAllocationHandle(OUT, address + size + 100),
        lambda: process.cuMemUnmap(address + size, size),
    ):
        step()
        assert (process.free_mib(), gpus.used()) == (ROOM - 256, 128 * MIB + size)
    process.cuMemRelease(handle)
    assert (process.free_mib(), gpus.used()) == (ROOM, 128 * MIB)


@pytest.mark.parametrize("between", ["nothing", "a gap", "host memory"])
def test_one_call_unmaps_many_mappings_and_no_neighbour(job, between):
    process, size = job.start(), 64 * MIB
    address = process.cuMemAddressReserve(OUT, 5 * size, 0, 0, 0)
    middle = {"nothing": located(), "a gap": None, "host memory": located(HOST_NUMA)}[between]
    for i, properties in enumerate([located(), located(), middle, located(), located()]):
        if properties:
            handle = process.cuMemCreate(OUT, size, properties, 0)
            process.cuMemMap(address + i * size, size, 0, handle, 0)
            process.cuMemRelease(handle)
    process.cuMemUnmap(address + size, 3 * size)
    assert process.free_mib() == ROOM - 128


def test_virtual_memory_needs_no_context_and_is_charged_where_it_lies(job):
    """https://github.com/Project-HAMi/HAMi-core/issues/169: cuMemCreate without a context crashes."""
    process = job.process()
    process.cuInit(0)
    assert process.fill(512, lambda mib: process.cuMemCreate(OUT, mib * MIB, located(index=1), 0)) == 4096
    assert process.start(0).free_mib() == ROOM


@pytest.mark.parametrize("pooled", [False, True], ids=["cuMemCreate", "a pool"])
def test_memory_in_a_locality_domain_is_charged_to_its_gpu(job, gpus, pooled):
    process, domain = job.start(0), located(ways.LOCALITY_DOMAIN, 2 << 8 | 1)
    pool = process.cuMemPoolCreate(OUT, domain)
    allocate, *where = (process.cuMemAllocFromPoolAsync, pool) if pooled else (process.cuMemCreate, domain)
    assert process.fill(512, lambda mib: allocate(OUT, mib * MIB, *where, 0)) == 4096
    assert (gpus.used(1), process.free_mib()) == (4096 * MIB, ROOM)


@pytest.mark.parametrize("kind", [HOST, HOST_NUMA])
def test_host_memory_is_not_charged(job, kind):
    """https://github.com/Project-HAMi/HAMi-core/issues/187: host memory is charged."""
    process = job.start()
    process.cuMemCreate(OUT, 2048 * MIB, located(kind), 0)
    process.cuMemAllocFromPoolAsync(OUT, 2048 * MIB, process.cuMemPoolCreate(OUT, located(kind)), 0)
    process.cuMemAllocHost_v2(OUT, 8 * MIB)
    assert process.free_mib() == ROOM


def test_a_free_is_credited_to_the_gpu_of_the_allocation(job):
    """https://github.com/Project-HAMi/HAMi-core/pull/311: a free is credited to the current GPU."""
    process = job.start(0)
    frees = [way(process, 64) for way in WAYS]
    process.start(1).allocate(1024)
    for free in frees:
        free()
    assert process.free_mib() == 4096 - 128 - 1024
    assert process.start(0).free_mib() == ROOM


def test_a_second_free_is_the_drivers_error_and_earns_nothing(job):
    process = job.start()
    process.allocate(100)
    free = ways.plain(process, 200)
    free()
    with pytest.raises(DriverError, match=f"{INVALID_VALUE},"):
        free()
    assert process.free_mib() == ROOM - 100


def test_thousands_of_allocations_are_each_given_back(job):
    process = job.start()
    addresses = [process.cuMemAlloc_v2(OUT, 65536) for _ in range(2048)]
    assert process.free_mib() == ROOM - 128
    for address in addresses[::2] + addresses[:0:-2]:
        process.cuMemFree_v2(address)
    process.allocate(ROOM)


@pytest.mark.parametrize(
    ("call", "arguments", "error"),
    [
        ("cuMemAlloc_v2", (OUT, 0), INVALID_VALUE),
        ("cuMemAlloc_v2", (0, MIB), INVALID_VALUE),
        ("cuMemAllocAsync", (0, MIB, 0), INVALID_VALUE),
        ("cuMemAllocFromPoolAsync", (OUT, MIB, 0, 0), INVALID_VALUE),
        ("cuMemCreate", (OUT, 2 * MIB, 0, 0), INVALID_VALUE),
        ("cuMemCreate", (OUT, 2 * MIB, located(index=7), 0), 101),
        ("cuMemCreate", (OUT, 2 * MIB, located(index=-1), 0), 101),
        ("cuMemPoolCreate", (OUT, 0), INVALID_VALUE),
        ("cuArrayCreate_v2", (OUT, 0), INVALID_VALUE),
        ("cuArray3DCreate_v2", (OUT, 0), INVALID_VALUE),
        ("cuCtxCreate_v2", (OUT, 0, 1000), 101),
        ("cuDevicePrimaryCtxRetain", (OUT, -1), 101),
    ],
)
def test_a_wrong_call_gets_the_drivers_own_error(job, call, arguments, error):
    process = job.start()
    with pytest.raises(DriverError, match=f"{error},"):
        getattr(process, call)(*arguments)
    process.cuCtxSynchronize()
    assert process.free_mib() == ROOM


def test_without_a_context_the_error_is_the_drivers(job):
    process = job.process()
    process.cuInit(0)
    with pytest.raises(DriverError, match=f"{INVALID_CONTEXT},"):
        process.allocate(1 << 20)


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("cuMemAlloc_v2", (OUT, 2**64 - 1)),
        ("cuMemAllocManaged", (OUT, 2**64 - MIB, 1)),
        ("cuMemAllocAsync", (OUT, 2**63, 0)),
        ("cuMemCreate", (OUT, 2**64 - 2 * MIB, located(), 0)),
    ],
)
def test_a_size_that_would_overflow_is_refused(job, call, arguments):
    process = job.start()
    with pytest.raises(RefusedError):
        getattr(process, call)(*arguments)
    assert (process.free_mib(), len(process.messages)) == (ROOM, 1)


@pytest.mark.parametrize("way", WAYS)
def test_whichever_driver_call_fails_the_charge_follows_what_is_really_held(job, gpus, way):
    """https://github.com/Project-HAMi/HAMi-core/issues/306: a failed call leaks its charge."""
    for skip in range(100):
        process = job.start()
        process.interfere(skip=skip, result=UNKNOWN)
        try:
            way(process, 256)()
        except DriverError as error:
            assert error.args[0] == UNKNOWN
        struck = process.stop_interfering()
        process.cuCtxSynchronize()
        assert process.free_mib() == 1024 - gpus.used() / MIB, f"after call {skip} failed"
        job.forget(process)
        if not struck:
            break
    assert 2 <= skip < 99
