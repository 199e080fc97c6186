"""Every way to take device memory. Each takes about so many MiB, and gives a function that frees them."""

import struct

from tests.guard.probe import MIB, OUT

DEVICE, HOST, HOST_NUMA, LOCALITY_DOMAIN = 1, 2, 3, 6
FLOAT = 0x20
RELEASE_THRESHOLD = 4


def located(kind=DEVICE, index=0):
    """A CUmemAllocationProp or a CUmemPoolProps, for pinned memory there."""
    return struct.pack("4i72x", 1, 0, kind, index)


def shape(width, height=0, depth=0, form=FLOAT, channels=1, flags=0):
    """A CUDA_ARRAY3D_DESCRIPTOR."""
    return struct.pack("3Q3I4x", width, height, depth, form, channels, flags)


def compressed_shapes(side):
    """Square block-compressed textures by name, each with the bytes of its blocks of 4 by 4 texels.

    cuda.h has two ways to make one: a BC format, with the channels that its entry in CUarray_format names;
    or an array of one 32-bit element of 2 or 4 channels for each block, which a resource view decodes.
    """
    blocks = (side // 4) ** 2
    return {
        "BC1": (shape(side, side, form=0x91, channels=4), 8 * blocks),
        "BC3": (shape(side, side, form=0x95, channels=4), 16 * blocks),
        "BC4": (shape(side, side, form=0x97, channels=1), 8 * blocks),
        "BC5": (shape(side, side, form=0x99, channels=2), 16 * blocks),
        "BC6H": (shape(side, side, form=0x9B, channels=3), 16 * blocks),
        "BC7": (shape(side, side, form=0x9D, channels=4), 16 * blocks),
        "behind a BC1 view": (shape(side // 4, side // 4, form=0x03, channels=2), 8 * blocks),
        "behind a BC7 view": (shape(side // 4, side // 4, form=0x03, channels=4), 16 * blocks),
    }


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
