"""Every way to take device memory. Each takes about so many MiB, and gives a function that frees them."""

import struct

from tests.guard.probe import MIB, OUT

NOWHERE, DEVICE, HOST, HOST_NUMA, LOCALITY_DOMAIN = 0, 1, 2, 3, 6
PINNED, MANAGED = 1, 2
STACK_SIZE, HEAP_SIZE = 0, 2
FLOAT = 0x20
RELEASE_THRESHOLD = 4


def located(kind=DEVICE, index=0, type=PINNED):
    """A CUmemAllocationProp or a CUmemPoolProps."""
    return struct.pack("4i72x", type, 0, kind, index)


def shape(width, height=0, depth=0, form=FLOAT, channels=1, flags=0):
    """A CUDA_ARRAY3D_DESCRIPTOR."""
    return struct.pack("3Q3I4x", width, height, depth, form, channels, flags)


def keep_everything(probe, pool):
    probe.cuMemPoolSetAttribute(pool, RELEASE_THRESHOLD, struct.pack("Q", 2**64 - 1))


def plain(probe, mib):
    address = probe.allocate(mib)
    return lambda: probe.cuMemFree_v2(address)


def managed(probe, mib):
    address = probe.cuMemAllocManaged(OUT, mib * MIB, 1)
    return lambda: probe.cuMemFree_v2(address)


def narrow_rows(probe, mib):
    address, _ = probe.cuMemAllocPitch_v2(OUT, OUT, 8, mib * MIB // 512, 4)
    return lambda: probe.cuMemFree_v2(address)


def array(probe, mib):
    handle = probe.cuArrayCreate_v2(OUT, struct.pack("2Q2I", 2048, mib * 128, FLOAT, 1))
    return lambda: probe.cuArrayDestroy(handle)


def array_3d(probe, mib):
    handle = probe.cuArray3DCreate_v2(OUT, shape(256, 256, mib, channels=4))
    return lambda: probe.cuArrayDestroy(handle)


def mipmap(probe, mib):
    handle = probe.cuMipmappedArrayCreate(OUT, shape(2048, mib * 128), 1)
    return lambda: probe.cuMipmappedArrayDestroy(handle)


def virtual(probe, mib):
    handle = probe.cuMemCreate(OUT, mib * MIB, located(), 0)
    return lambda: probe.cuMemRelease(handle)


def mapped_and_released(probe, mib):
    handle = probe.cuMemCreate(OUT, mib * MIB, located(), 0)
    address = probe.cuMemAddressReserve(OUT, mib * MIB, 0, 0, 0)
    probe.cuMemMap(address, mib * MIB, 0, handle, 0)
    probe.cuMemRelease(handle)
    return lambda: probe.cuMemUnmap(address, mib * MIB)


def stream_ordered(probe, mib):
    address = probe.cuMemAllocAsync(OUT, mib * MIB, 0)
    return lambda: (probe.cuMemFreeAsync(address, 0), probe.cuStreamSynchronize(0))


def stream_ordered_per_thread(probe, mib):
    address = probe.cuMemAllocAsync_ptsz(OUT, mib * MIB, 0)
    return lambda: (probe.cuMemFreeAsync_ptsz(address, 0), probe.cuStreamSynchronize_ptsz(0))


def stream_ordered_freed_plainly(probe, mib):
    address = probe.cuMemAllocAsync(OUT, mib * MIB, 0)
    return lambda: (probe.cuMemFree_v2(address), probe.cuCtxSynchronize())


def default_pool(probe, mib):
    address = probe.cuMemAllocFromPoolAsync_ptsz(OUT, mib * MIB, probe.cuDeviceGetDefaultMemPool(OUT, 0), 0)
    return lambda: (probe.cuMemFreeAsync_ptsz(address, 0), probe.cuCtxSynchronize())


def own_pool(probe, mib):
    pool = probe.cuMemPoolCreate(OUT, located())
    address = probe.cuMemAllocFromPoolAsync(OUT, mib * MIB, pool, 0)
    return lambda: (probe.cuMemFreeAsync(address, 0), probe.cuCtxSynchronize(), probe.cuMemPoolDestroy(pool))


def stack_limit(probe, mib):
    """For each of an H200's threads. A kernel with a large stack frame has the driver do the same."""
    probe.cuCtxSetLimit(STACK_SIZE, 1024 + mib * MIB // (132 * 2048))


def device_heap(probe, mib):
    probe.cuCtxSetLimit(HEAP_SIZE, mib * MIB)
    probe.cuLaunchKernel(0)


def graph_node(probe, mib):
    graph = probe.cuGraphCreate(OUT, 0)
    probe.cuGraphAddMemAllocNode(OUT, graph, 0, 0, located() + struct.pack("16xQ8x", mib * MIB))
    probe.cuGraphLaunch(probe.cuGraphInstantiateWithFlags(OUT, graph, 0), 0)


def captured(probe, mib):
    stream = probe.cuStreamCreate(OUT, 1)
    probe.cuStreamBeginCapture_v2(stream, 0)
    for _ in range(30):
        probe.cuMemAllocAsync(OUT, mib * MIB // 30, stream)
    probe.cuGraphLaunch(
        probe.cuGraphInstantiateWithFlags(OUT, probe.cuStreamEndCapture(stream, OUT), 0), stream
    )


INDIRECT = [stack_limit, device_heap, graph_node, captured]  # these give no function
IN_CONTEXT = [plain, managed, narrow_rows, array, array_3d, mipmap]
OUTSIDE_CONTEXT = [
    virtual,
    mapped_and_released,
    stream_ordered,
    stream_ordered_per_thread,
    stream_ordered_freed_plainly,
    default_pool,
    own_pool,
]
WAYS = IN_CONTEXT + OUTSIDE_CONTEXT
