import pytest

from tests.commands.conftest import gpus  # noqa: F401
from tests.helpers import cgroups
from tests.helpers.clusters import TestCluster
from tests.site.login.sshd import Sshd
from tests.site.monitor.actors import as_sites_run_it
from tests.site.monitor.conftest import watch  # noqa: F401


@pytest.fixture(scope="module")
def shared_sshd(installation, gpus):  # noqa: F811
    cluster = TestCluster(installation, "", gpus, **as_sites_run_it(**cgroups.SLURM_CONF))
    with cgroups.constrained(cluster), Sshd(cluster).running() as sshd:
        yield sshd


@pytest.fixture
def sshd(shared_sshd):
    yield shared_sshd
    shared_sshd.cluster.configure("")
    shared_sshd.cluster.run("scancel", "--partition=gpu", user="root")
    shared_sshd.cluster.wait_until_empty()


@pytest.fixture
def cluster(sshd):
    return sshd.cluster
