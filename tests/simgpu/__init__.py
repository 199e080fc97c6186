"""The simulated GPUs of shardguard.sandbox.simgpu, compiled once into the tests' cache."""

from shardguard.sandbox import simgpu
from shardguard.sandbox.simgpu import MIB
from tests.simgpu import build

__all__ = ["MIB", "SimulatedGpus"]


class SimulatedGpus(simgpu.SimulatedGpus):
    def __init__(self, *arguments, cc=("cc",), **options):
        super().__init__(*arguments, built=build.driver_and_nvml(cc), **options)
