import pytest


@pytest.fixture(scope="module")
def shared_cluster(start_module_cluster):
    return start_module_cluster()


@pytest.fixture
def cluster(shared_cluster):
    """One node with two GPUs of 16 GiB and 4 shards. No test may leave it drained."""
    shared_cluster.configure("gpu_memory=16G")
    yield shared_cluster
    shared_cluster.run("scancel", "--partition=gpu", user="root")
    shared_cluster.wait_until_empty()
    assert shared_cluster.drained() == []
