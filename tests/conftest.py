"""Real Slurm clusters with the plugin, as `make install` leaves it."""

import contextlib
import os
import shutil

import pytest


@pytest.fixture(scope="session")
def installation():
    # Imported late: the hardware tests run on machines without Slurm.
    from tests.helpers.clusters import install_checkout

    installed = install_checkout()
    yield installed
    shutil.rmtree(installed.prefix)


def _public_path():
    """Like tmp_path, but the users who run jobs can read it."""
    from shardguard.sandbox.cluster import public_folder

    folder = public_folder("shardguard-test-")
    yield folder
    for _ in range(3):  # a step's end may still be writing to a state_dir in there, after srun has returned
        shutil.rmtree(folder, ignore_errors=True)
    assert not folder.exists()


public_path = pytest.fixture(_public_path, name="public_path")
public_module_path = pytest.fixture(_public_path, name="public_module_path", scope="module")


@contextlib.contextmanager
def _starter(installed):
    from tests.helpers.clusters import TestCluster

    with contextlib.ExitStack() as running:

        def start(settings="", *, gpus=None, plugin=True, installation=installed, **options):
            """`gpus` are SimulatedGpus, each with 4 shards unless `layouts` says otherwise."""
            cluster = TestCluster(installation, settings if plugin else None, gpus, **options)
            return running.enter_context(cluster)

        yield start


@pytest.fixture
def start_cluster(installation):
    """Starts clusters that last until the end of the test."""
    with _starter(installation) as start:
        yield start


@pytest.fixture(scope="module")
def start_module_cluster(installation):
    """Starts clusters that a module's tests share."""
    with _starter(installation) as start:
        yield start


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("root") and os.geteuid() != 0:
            item.add_marker(pytest.mark.skip(reason="needs root, which CI has"))
