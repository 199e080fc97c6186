"""A CUDA program: take.py MIB... takes each size in turn, frees it, and exits 0 even if it is refused.

`+MIB` keeps the memory, and `wait=FILE` says so on the output and waits for that file.
"""

import ctypes
import os
import sys
import time

cuda = ctypes.CDLL("libcuda.so.1")
context, address = ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
cuda.cuCtxSetCurrent(context)
for word in sys.argv[1:]:
    if word.startswith("wait="):
        print("waiting", flush=True)
        while not os.path.exists(word[5:]):
            time.sleep(0.02)
    elif not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(int(word) << 20)) and word[0] != "+":
        cuda.cuMemFree_v2(address)
