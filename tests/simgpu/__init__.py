"""Simulated NVIDIA GPUs, over which real frameworks run their real allocators. See docs/simulated-gpu.md."""

from tests.simgpu.cards import MIB, SimulatedGpus

__all__ = ["MIB", "SimulatedGpus"]
