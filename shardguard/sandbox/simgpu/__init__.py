"""Simulated NVIDIA GPUs, over which real programs run their real allocators. See docs/simulated-gpu.md."""

from .cards import MIB, SimulatedGpus

__all__ = ["MIB", "SimulatedGpus"]
