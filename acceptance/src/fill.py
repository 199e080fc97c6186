"""Takes GPU memory through a framework until it is refused or has enough, and prints one line about it.

    fill: rank=0 held=3584 refused=yes

It runs in the site's environments, on Python 3.6 or later, and launches no kernel.
"""

import argparse
import importlib.util
import os
import time

MIB = 1 << 20


def with_torch():
    import torch

    return lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")


def with_jax():
    import jax
    import numpy

    gpu = jax.devices("gpu")[0]
    return lambda size: jax.device_put(numpy.zeros(size, numpy.uint8), gpu).block_until_ready()


def with_tensorflow():
    import tensorflow

    tensorflow.config.set_soft_device_placement(False)  # or it would fill the host's memory instead

    def allocate(size):
        with tensorflow.device("/GPU:0"):
            return tensorflow.raw_ops.Empty(shape=[size // 4], dtype=tensorflow.float32)

    return allocate


FRAMEWORKS = {"torch": with_torch, "jax": with_jax, "tensorflow": with_tensorflow}
REFUSALS = ("out of memory", "RESOURCE_EXHAUSTED", "ResourceExhaustedError")


def say(text):
    os.write(1, f"fill: {text}\n".encode())  # one write, because ranks share the output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", choices=FRAMEWORKS)
    parser.add_argument("--step", type=int, required=True, help="MiB in each allocation")
    parser.add_argument("--most", type=int, required=True, help="MiB to stop at")
    parser.add_argument("--hold-until", metavar="FILE", help="keep the memory until this exists")
    options = parser.parse_args()

    # A framework that is there but cannot be imported is a failure.
    if not importlib.util.find_spec(options.module):
        return say(f"missing={options.module}")
    allocate, kept, refused = FRAMEWORKS[options.module](), [], "no"
    try:
        while len(kept) * options.step < options.most:
            kept.append(allocate(options.step * MIB))
    except Exception as error:
        if not any(words in repr(error) for words in REFUSALS):
            raise
        refused = "yes"
    say(f"rank={os.environ.get('SLURM_PROCID', 0)} held={len(kept) * options.step} refused={refused}")
    while options.hold_until and not os.path.exists(options.hold_until):
        time.sleep(0.1)


if __name__ == "__main__":
    main()
