import ctypes
import os
import socket
import subprocess

import pytest

from tests.helpers.clusters import wait_for
from tests.jobs.recipes import tools
from tests.jobs.recipes.project import Project
from tests.site.accounting import programs
from tests.site.accounting.cluster import AccountingCluster

NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}


@pytest.fixture(scope="module")
def commands():
    return tools.folder()


@pytest.fixture(scope="module")
def loopback_only(commands, installation):
    """Moves this process to a host with no other network, since the tools listen on every address."""
    programs.usr()  # whatever downloads must do so first
    libc = ctypes.CDLL(None, use_errno=True)
    before = [os.open(f"/proc/thread-self/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
    assert libc.unshare(sum(NAMESPACES.values())) == 0, os.strerror(ctypes.get_errno())
    socket.sethostname("localhost")
    # Slurm resolves with AI_ADDRCONFIG, for which 127.0.0.1 does not count as an address.
    subprocess.run("ip link set lo up && ip address add 127.0.0.2/8 dev lo", shell=True, check=True)
    yield
    for namespace in before:
        assert libc.setns(namespace, 0) == 0
        os.close(namespace)


class Site(AccountingCluster):
    """One simulated GPU of 32 GiB in 8 shards.

    It is configless, so that Slurm's commands still find it after a tool has dropped SLURM_CONF.
    """

    def __init__(self, installation):
        super().__init__(installation, nodes=[[("a100", 8, 32768)]], configless=True)
        for daemon in ("mariadbd", "slurmdbd"):
            self.run_dir(daemon).mkdir()
        # A requeued job waits until its credential has expired.
        self.slurm_conf["AuthInfo"] = f"socket={self.folder}/munge/socket,cred_expire=5"
        self.write_slurm_conf()

    def environment(self, user=None):
        return {**super().environment(user), "SLURM_CONF": f"{self.etc}/slurm.conf"}  # slurmdbd needs it


@pytest.fixture(scope="module")
def cluster(loopback_only, installation):
    with Site(installation) as site:
        wait_for(lambda: any(gpu.memory for gpu in site.devices()))
        yield site


@pytest.fixture
def project(cluster, commands, request):
    yield Project(cluster, commands, cluster.work / request.node.name[:40])
    cluster.run("scancel", "--partition=gpu", user="root")
    cluster.wait_until_empty()
    assert cluster.drained() == []
