"""The simulated GPUs of simulator/, compiled once into the tests' cache."""

import simulator
from simulator import MIB
from tests.helpers.simgpu import build

__all__ = ["MIB", "SimulatedGpus"]


class SimulatedGpus(simulator.SimulatedGpus):
    def __init__(self, *arguments, cc=("cc",), **options):
        super().__init__(*arguments, built=build.driver_and_nvml(cc), **options)
