"""What the runner has prepared. A check that lacks something is skipped, and the report says why."""

import functools

import pytest

from tests.hardware import machine
from tests.hardware.node import RealNode
from tests.hardware.runner import Runner


@pytest.fixture(scope="session", autouse=True)
def runner(pytestconfig):
    for plugin in pytestconfig.pluginmanager.get_plugins():
        if isinstance(plugin, Runner):
            return plugin
    pytest.exit("these checks fill the GPUs; run them with `make test-gpu`, which sees that they are idle", 1)


@pytest.fixture
def real_gpu(runner):
    return runner.gpu or pytest.skip(runner.why_no_gpu)


@pytest.fixture
def kernels(real_gpu):
    if real_gpu.is_simulated:
        pytest.skip("it needs real kernels, and this GPU is simulated")


@pytest.fixture
def is_control(runner):
    """Whether the check has failed, and is now to run only its control. See `Group.control`."""
    return runner.is_control


@pytest.fixture
def figure(record_property):
    """Adds a line to the report."""
    return functools.partial(record_property, "figure")


@pytest.fixture(scope="session")
def installation(runner):
    return runner.installation or pytest.skip(runner.why_no_slurm)


@pytest.fixture
def start_cluster(start_cluster):
    return functools.partial(start_cluster, slurm_conf=machine.SLURM_CONF)


@pytest.fixture
def cluster(real_gpu, start_cluster):
    """With 4 shards, and settings to change. Only for a check that runs alone: job ids would collide."""
    return machine.wait_for_inventory(start_cluster(layouts=[real_gpu.layout(4)]))


@pytest.fixture
def node(runner, real_gpu, installation, public_path):
    """The cluster that checks share, with the default line and shards of about 4 GiB."""
    return RealNode(runner.cluster, public_path, real_gpu)
