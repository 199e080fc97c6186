"""Programs that take GPU memory in unusual ways, through real srun, each beside an opted-out control.

The simulated card has 16 GiB in 4 shards, and an H200's contexts and channels.
"""

import os
import re
import subprocess

import pytest

from tests.guard import ways
from tests.guard.job import CHANNELS
from tests.guard.probe import MIB, OUT, DriverError, Probe, RefusedError
from tests.guard.toolchain import NATIVE
from tests.helpers.simgpu import SimulatedGpus

BUDGET, CONTEXT = 4096, 518


@pytest.fixture(scope="module")
def cluster(start_module_cluster, public_module_path):
    gpus = SimulatedGpus(public_module_path / "gpus", [16384], context_mib=CONTEXT, channel_mib=9)
    return start_module_cluster("", gpus=gpus)


def deep_library(process, mib):
    deep = os.RTLD_NOW | os.RTLD_DEEPBIND
    library = process.dlopen(NATIVE.shared("libuser.so", "cuda_library.c"), deep)
    process.call(process.dlsym(library, "start"), deep)
    if process.call(process.dlsym(library, "fill"), 0)[0] < mib:
        raise RefusedError


def managed_pool(process, mib):
    pool = process.cuMemGetDefaultMemPool(OUT, ways.located(ways.NOWHERE)[8:16], ways.MANAGED)
    process.cuMemAllocFromPoolAsync(OUT, mib * MIB, pool, 0)


def behind_the_driver(process, mib):
    ways.plain(process, mib // 2), ways.managed(process, mib // 2)


@pytest.mark.parametrize("way", [*ways.INDIRECT, deep_library, managed_pool, behind_the_driver])
def test_6000_mib_are_refused(cluster, way):
    linked = way is behind_the_driver
    script = "LD_PRELOAD=libcuda.so.1:$LD_PRELOAD " * linked + f"exec {NATIVE.probe(linked)}"

    def start(argv, **options):
        return cluster.popen(*argv, errors=None, **options)

    def outcome(*flags):
        cluster.gpus.reset_peaks()
        srun = ["srun", "-u", "--gres=shard:1", *flags, "sh", "-c", script]
        process = Probe(srun, None, "linked" if linked else "dlsym", start)
        try:
            way(process if way is deep_library else process.start(), 6000)
        except (RefusedError, DriverError):
            return "refused", cluster.gpus.peak() <= BUDGET * MIB
        finally:
            process.process.communicate()
        return "granted", cluster.gpus.peak() <= BUDGET * MIB

    assert (outcome(), outcome("--shardguard=off")) == (("refused", True), ("granted", False))


def test_with_every_shard_taken_by_a_greedy_job_the_last_gets_as_much_as_the_first(cluster):
    command = ["srun", "-u", "--gres=shard:1", cluster.gpus.take_gpu_memory, "--hold", "--block=2"]
    jobs, taken = [], []
    for _ in range(4):
        jobs.append(cluster.popen(*command, stdin=subprocess.PIPE))
        taken.append(int(re.findall(r"\d+", jobs[-1].stdout.readline() + jobs[-1].stdout.readline())[-1]))
    for job in jobs:
        job.communicate()
    assert taken == [BUDGET - CONTEXT - CHANNELS] * 4
