import shutil

import pytest

from shardguard.sandbox.cluster import public_folder
from tests.helpers.simgpu import SimulatedGpus


@pytest.fixture(scope="module")
def gpus():
    folder = public_folder("shardguard-gpus-")
    yield SimulatedGpus(folder, memory_mib=[16384, 16384])
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster, gpus):
    return start_module_cluster(gpus=gpus)


@pytest.fixture
def cluster(shared_cluster):
    """Two simulated GPUs of 16 GiB and 4 shards, with the default settings and no jobs."""
    yield shared_cluster
    shared_cluster.gpus.set_nvml_faults()
    shared_cluster.configure("")
    shared_cluster.run("scancel", "--partition=gpu", user="root")
    shared_cluster.run("scancel", "--partition=other", user="root")
    shared_cluster.wait_until_empty()
