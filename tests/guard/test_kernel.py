"""Each way that NVIDIA's kernel driver has to get, share and free memory. The job has 1024 MiB of 4096."""

import errno
import os
import struct

import pytest

from shardguard.state import ledger
from simulator.cards import Instance, Kernel
from tests.guard import kernel, ways
from tests.guard.job import ROOM, share
from tests.guard.kernel import Client
from tests.guard.probe import MIB, OUT, ROUTES, DriverError, RefusedError

UNCOUNTED = "shardguard: the driver layer cannot count this process's GPU memory"
HUGE_PAGES, SMALL_PAGES, LARGEST_PAGES = (3 << 23, 0), (1 << 23, 0), (3 << 23, 2 << 20)
REQUESTS = {
    "under the device": lambda client: client.allocate(256),
    "under the subdevice": lambda client: client.allocate(256, client.subdevice),
    "with a handle of the kernel's choice": lambda client: client.allocate(256, handle=0),
    "from the heap": lambda client: client.use_heap(2, {88: 256 * MIB}),
    "from a range of the heap": lambda client: client.use_heap(14, {80: 256 * MIB}),
    "as a tiled surface": lambda client: client.use_heap(6, {56: 8192, 60: 32768}),
}


@pytest.mark.parametrize("request_", REQUESTS)
@pytest.mark.parametrize("freed_by", ["its own request", "the heap's"])
def test_each_request_stops_at_the_budget_and_gives_it_back(job, gpus, request_, freed_by):
    client = Client(job.process())
    *handles, refused = (REQUESTS[request_](client) for _ in range(5))
    assert (all(handles), refused, job.held_mib(), gpus.used()) == (True, None, 1024, 1024 * MIB)
    for handle in handles:
        client.use_heap(3, {44: handle}) if freed_by == "the heap's" else client.free(handle)
    assert (job.held_mib(), gpus.used()) == (0, 0)


def test_host_memory_and_address_ranges_cost_nothing(job):
    client = Client(job.process())
    assert client.allocate(2048, kind=kernel.SYSTEM_MEMORY) and client.allocate_system_memory(2048)
    assert client.use_heap(2, {56: 1 << 25, 88: 2048 * MIB}) and client.use_heap(
        2, {52: 0x80000, 88: 2048 * MIB}
    )
    assert (job.held_mib(), client.probe.messages) == (0, [])


@pytest.mark.parametrize(
    ("mib", "attributes", "charged"),
    [(1 / 256, SMALL_PAGES, 1 / 16), (1 / 256, HUGE_PAGES, 2), (2.5, (0, 0), 4), (2, LARGEST_PAGES, 512)],
)
def test_the_charge_is_the_size_that_the_kernel_gave(job, gpus, mib, attributes, charged):
    Client(job.process()).allocate(mib, attributes=attributes)
    assert job.held_mib() == gpus.used() / MIB == charged


def test_memory_that_turns_out_larger_than_the_budget_allows_goes_back(job, gpus):
    client = Client(job.process())
    client.allocate(600)
    assert client.allocate(2, attributes=LARGEST_PAGES) is None
    assert job.held_mib() == gpus.used() / MIB == 600


@pytest.mark.parametrize(("freed", "left"), [("subdevice", 300), ("device", 200), ("handle", 200)])
def test_an_object_takes_its_children_with_it_and_no_other_clients(job, gpus, freed, left):
    client, other = Client(process := job.process()), Client(process)
    client.allocate(100), client.allocate(50, client.subdevice), other.allocate(200)
    assert client.free(getattr(client, freed)) == 0
    assert job.held_mib() == gpus.used() / MIB == left


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_duplicated_memory_is_charged_once_until_its_last_handle_goes(job, gpus, order):
    first, second = Client(process := job.process()), Client(process)
    original = first.allocate(600)
    copy = second.duplicate(first, original)
    frees = [(first, original), (second, second.handle), (first, first.duplicate(second, copy))]
    for place, left in zip(order, (600, 600, 0)):
        assert frees[place][0].free(frees[place][1]) == 0
        assert job.held_mib() == gpus.used() / MIB == left


def test_a_free_that_the_kernel_refuses_earns_nothing(job):
    client = Client(job.process())
    handle = client.allocate(100)
    client.probe.interfere("kernel frees", result=errno.EINTR)
    with pytest.raises(AssertionError):
        client.free(handle)
    assert (job.held_mib(), client.free(handle), client.free(handle) != 0, job.held_mib()) == (
        100,
        0,
        True,
        0,
    )


def test_a_failed_request_keeps_its_errno_and_costs_nothing(job):
    client = Client(process := job.process())
    call = struct.pack("4IQ24x", client.handle, client.device, 7, kernel.VIDEO_MEMORY, client.parameters)
    client.allocate(64)
    process.interfere("kernel allocates", result=errno.EINTR, milliseconds=1100)  # so the ledger is verified
    error = process.run("errno_after", process.dlsym(0, "ioctl"), client.descriptor, 0xC030462B, call)
    assert (error % 2**32, job.held_mib()) == (errno.EINTR, 64)


def test_a_handle_that_is_used_again_before_its_free_has_returned_stays_charged(job, gpus):
    process = job.start()
    assert process.run("churn", process.context, 8, job.toolchain.rounds(3000), 8 * MIB, 3, 4) % 2**32 == 0
    assert job.held_mib() == gpus.used() / MIB == 128


@pytest.mark.parametrize("length", [16, 436, 444, 460, 1028])
def test_sizes_are_lowered_in_every_releases_list(job, length):
    job.view = True
    client = Client(job.process())
    client.allocate(100)
    assert [client.size_mib(index, length) for index in (8, kernel.TOTAL, kernel.FREE)] == [1024, 1024, 924]


def test_a_child_that_goes_on_with_its_parents_client_sees_the_budget(job):
    job.view = True
    client = Client(job.process())
    client.allocate(100)
    client.probe.run("fork_and_wait")
    assert (client.size_mib(kernel.TOTAL), client.size_mib(kernel.FREE)) == (1024, 924)


@pytest.mark.parametrize(
    "layout", [(40, 32), (40, 36), (32, 24), (32, 28)], ids=["515", "525", "short 515", "short"]
)
def test_older_layouts_are_held_too(job, other_gpus, layout):
    other_gpus(kernel=Kernel(*layout))
    job.view = True
    process = job.start()
    assert (process.fill(), process.cuDeviceTotalMem_v2(OUT, 0), len(process.messages)) == (
        ROOM,
        1024 * MIB,
        1,
    )


UNKNOWN = {
    "another layout": Kernel(alloc_size=56, status_offset=48),
    "another class": Kernel(video_class=0x4040),
    "no device, as under WSL": Kernel(has_device=False),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("driver", UNKNOWN)
def test_an_unknown_drivers_plain_allocations_are_held_and_the_job_is_told(job, other_gpus, driver, route):
    other_gpus(kernel=UNKNOWN[driver])
    job.view = True
    process = job.start(route=route)
    process.cuCtxCreate_v2(OUT, 0, 0)
    ways.managed(process, 64)
    process.cuMemFree_v2(process.allocate(512))
    assert len(process.messages) == 1 and process.messages[0].startswith(UNCOUNTED)
    assert process.fill() == 1024 - 128 - 64, "the headroom stands for the contexts"
    assert not ledger.Tally(job.ledger.read_bytes()).is_complete, (
        "a receipt would give a peak that is too low"
    )
    assert process.cuDeviceTotalMem_v2(OUT, 0) == 1024 * MIB, "the frameworks' caps are fractions of this"


def test_memory_of_a_device_that_never_told_its_uuid_is_left_alone_and_the_job_is_told(job):
    client = Client(job.process())
    second = client.make(client.handle, kernel.DEVICE)
    assert client.allocate(2048, second)
    assert client.probe.messages[0].startswith(UNCOUNTED)


@pytest.mark.parametrize(
    "argument", [0, struct.pack("4I32x", 1, 2, 3, 0x2080), struct.pack("4I32x", 1, 2, 3, 0x40)]
)
def test_another_devices_request_of_the_same_number_is_untouched(job, argument):
    if job.toolchain.emulator:
        pytest.skip("qemu-user answers unknown requests itself")
    process = job.start()
    other = process.run("open", "/dev/zero", os.O_RDONLY)
    result, *after = process.call(
        process.own("errno_after"), process.dlsym(0, "ioctl"), other, 0xC030462B, argument
    )
    assert (result % 2**32, after, process.messages) == (errno.ENOTTY, [argument] if argument else [], [])


def test_a_process_pays_for_its_channels_once_while_it_has_any(job, other_gpus):
    cards = other_gpus(channel_mib=10)
    process = job.start()
    created = process.cuCtxCreate_v2(OUT, 0, 0)
    assert job.held_mib() == cards.used() / MIB == 2 * 128 + 10
    process.cuCtxDestroy_v2(created)
    assert job.held_mib() == 128 + 10
    process.cuDevicePrimaryCtxRelease_v2(0)
    assert job.held_mib() == 0


@pytest.fixture
def instances(job, other_gpus):
    """The second card has two MIG instances. The job holds half of the larger."""
    cards = other_gpus()
    numbers = cards.partition(1, [Instance("1g", 1024, 7), Instance("3g", 4096, 2)])
    job.shares, job.view = [share(uuid, uuid, job=2) for uuid in list(numbers)[1:]], True
    return cards, numbers


@pytest.mark.parametrize("memory_mib", [0, 4096])
def test_a_mig_instance_is_held_by_its_own_uuid_and_size(job, instances, memory_mib):
    cards, numbers = instances
    _, large = numbers
    job.shares[0].memory = memory_mib * MIB
    first, second = (job.start(CUDA_VISIBLE_DEVICES=large) for _ in range(2))
    first.allocate(512)
    assert (second.cuDeviceTotalMem_v2(OUT, 0), second.fill()) == (2048 * MIB, 2048 - 256 - 512)
    assert cards.peak(numbers[large]) == 2048 * MIB


def test_a_client_that_goes_from_instance_to_instance_sees_only_the_steps_own_shrunk(job, instances):
    client, totals = Client(job.process(), card=1), []
    for gpu_instance in (2, 7, 2):
        entered = client.make(client.subdevice, kernel.GPU_INSTANCE, struct.pack("I", gpu_instance))
        totals.append(client.size_mib(kernel.TOTAL))
        client.free(entered)
    assert totals == [2048, 1024, 2048]


def test_a_gpu_with_unified_memory_is_held_and_shows_the_budget(job, other_gpus):
    cards = other_gpus(unified=[0])
    job.view = True
    process = job.start()
    assert Client(process).allocate_system_memory(128)
    assert process.cuMemGetInfo_v2(OUT, OUT) == [(ROOM - 128) * MIB, 1024 * MIB]
    assert (process.fill(), cards.peak()) == (ROOM - 128, 1024 * MIB)


def test_without_a_given_size_its_share_is_of_the_hosts_memory(job, other_gpus):
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // MIB
    other_gpus([host_mib], unified=[0])
    job.shares, job.view = [share(total=8)], True
    assert job.start().cuDeviceTotalMem_v2(OUT, 0) // MIB == host_mib // 8


@pytest.mark.parametrize("way", ways.INDIRECT)
def test_memory_that_is_no_plain_allocation_is_refused_past_the_budget_and_had_within(job, gpus, way):
    process = job.start()
    with pytest.raises(DriverError if way is ways.device_heap else RefusedError):
        way(process, 1500)
    assert gpus.peak() <= 1024 * MIB
    job.forget(process)
    way(job.start(), 600)
    assert 600 <= job.held_mib() == gpus.used() / MIB
