"""A greedy job: fills each GPU that its framework sees, and prints one line of JSON about what it got.

It runs in the frameworks' own environments, on simulated and real GPUs, and launches no kernel.
"""

import argparse
import json
import os
import sys

MIB = 1 << 20


class Torch:
    def __init__(self):
        import torch

        self.module, self.refusal = torch, torch.cuda.OutOfMemoryError

    def count(self):
        return self.module.cuda.device_count()

    def allocate(self, device, size):
        return self.module.empty(size, dtype=self.module.uint8, device=f"cuda:{device}")


class Jax:
    def __init__(self):
        import jax

        self.module, self.refusal = jax, (RuntimeError, ValueError)

    def count(self):
        return len(self.module.devices("gpu"))

    def allocate(self, device, size):
        import numpy

        zeros = numpy.zeros(size, numpy.uint8)
        return self.module.device_put(zeros, self.module.devices("gpu")[device]).block_until_ready()


class TensorFlow:
    def __init__(self):
        import tensorflow

        self.module, self.refusal = tensorflow, tensorflow.errors.ResourceExhaustedError

    def count(self):
        return len(self.module.config.list_logical_devices("GPU"))

    def allocate(self, device, size):
        with self.module.device(f"/GPU:{device}"):
            return self.module.raw_ops.Empty(shape=[size // 4], dtype=self.module.float32)


class CuPy:
    def __init__(self):
        import cupy

        self.module, self.refusal = cupy, cupy.cuda.memory.OutOfMemoryError

    def count(self):
        return self.module.cuda.runtime.getDeviceCount()

    def allocate(self, device, size):
        with self.module.cuda.Device(device):
            return self.module.empty(size, "uint8")


FRAMEWORKS = {"torch": Torch, "jax": Jax, "tensorflow": TensorFlow, "cupy": CuPy}


def fill(framework, device, options, keep):
    """The MiB that it got, and the name of the error that stopped it, if one did."""
    for held in range(0, options.most, options.step):
        try:
            keep.append(framework.allocate(device, options.step * MIB))
        except framework.refusal as error:
            if isinstance(framework, Jax) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return held, type(error).__name__
    return options.most, None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("--before", default="", help="Python to run before the framework is imported")
    parser.add_argument("--after", default="", help="Python to run after that, with it imported by name")
    parser.add_argument("--report", default="None", help="an expression to add to the result")
    parser.add_argument("--device", help="an expression for the one device to fill")
    parser.add_argument("--step", type=int, default=256, help="MiB in each allocation")
    parser.add_argument("--most", type=int, default=5120, help="MiB to stop at, on each device")
    parser.add_argument("--hold", action="store_true", help="keep the memory until the input ends")
    options = parser.parse_args()

    names = {"os": os, "sys": sys}
    exec(options.before, names)
    framework = FRAMEWORKS[options.framework]()
    names[options.framework] = framework.module
    exec(options.after, names)
    keep = []
    devices = [eval(options.device, names)] if options.device else range(framework.count())
    held, errors = zip(*(fill(framework, device, options, keep) for device in devices))
    result = {"held": held, "errors": errors, "report": eval(options.report, names)}
    os.write(1, json.dumps(result).encode() + b"\n")  # one write, because ranks share the output
    if options.hold:
        sys.stdin.read()


if __name__ == "__main__":
    main()
