import shutil

import pytest

from shardguard.sandbox.cluster import public_folder
from tests.helpers.simgpu import SimulatedGpus
from tests.jobs.containers import jobs


@pytest.fixture(scope="module")
def folder():
    made = public_folder("shardguard-test-")
    yield made
    shutil.rmtree(made)


@pytest.fixture(scope="module")
def gpus(folder):
    return SimulatedGpus(folder / "gpus", [16384, 16384], context_mib=jobs.CONTEXT)


@pytest.fixture(scope="module")
def recipes(installation):
    return installation.prefix / "share/shardguard/containers"
