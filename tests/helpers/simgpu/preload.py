"""Runs at the start of a framework environment's Python, as the package `simulated_cuda`."""

import ctypes
import glob
import os

# Once they are loaded, a request for one of these names finds them, and not a CUDA toolkit's.
for _library in glob.glob(os.path.join(os.path.dirname(__file__), "*.so.*[0-9]")):
    ctypes.CDLL(_library)

# JAX looks for the device file before it tries CUDA, and for the versions of libraries that are not here.
_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidia0" or _exists(path)
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
