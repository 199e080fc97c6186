"""Simulated NVIDIA GPUs, over which real programs run their real allocators.

The cards are one file that every process and user maps. Memory is shared as a card's is, and comes back
when a process dies. The folder holds libcuda.so.1, libnvidia-ml.so.1, `nvidia-smi` and `take-gpu-memory`;
each one's C file says what it covers. The libraries get memory and sizes from a simulated kernel driver,
through libc's `ioctl`.

tests/helpers/simgpu adds a simulated CUDA runtime, and tests/site/vendors/kernel.py the files of MIG and AMD.
"""

from .cards import MIB, SimulatedGpus

__all__ = ["MIB", "SimulatedGpus"]
