"""JAX's pool grows to a cap of one shard, and keeps that memory. Only then do NVIDIA's libraries start."""

import ctypes
import sys

import jax.numpy as np
from probe import Jax
from take import BLOCK, meet

HANDLES = {
    "libcublas.so.13": "cublasCreate_v2",
    "libcusolver.so.12": "cusolverDnCreate",
    "libcufft.so.12": "cufftCreate",
}

held = [Jax().allocate(0, BLOCK << 20) for _ in range(12)]  # the pool doubles as it grows
del held
if "simulated_cuda" in sys.modules:  # JAX cannot compile for a simulated GPU
    for library, create in HANDLES.items():
        status = getattr(ctypes.CDLL(library), create)(ctypes.byref(ctypes.c_void_p()))
        assert not status, f"{create} gave {status}"
else:
    np.linalg.svd(np.eye(64))[1].block_until_ready()
    np.fft.fft(np.ones(999)).block_until_ready()
meet(1)
print("done: the libraries have started")
