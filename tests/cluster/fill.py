"""A CUDA program: fill.py TOTAL [PIECE] takes TOTAL MiB, in pieces, and exits 3 if it is refused."""

import ctypes
import sys

cuda = ctypes.CDLL("libcuda.so.1")
context, address = ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
cuda.cuCtxSetCurrent(context)
total, piece = int(sys.argv[1]), int(sys.argv[-1])
for taken in range(0, total, piece):
    if cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(min(piece, total - taken) << 20)):
        sys.exit(3)
