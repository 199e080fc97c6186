"""The tests here use only what docs/compatibility.md calls public, and `tests.helpers.clusters`."""

import shutil
import tempfile
from pathlib import Path

import pytest

from tests.helpers.cache import cache_dir
from tests.helpers.clusters import Layout
from tests.helpers.simgpu import SimulatedGpus
from tests.site.compat import released
from tests.site.compat.comparing import RELEASED_DEFAULT, Pair


@pytest.fixture(scope="session")
def folder():
    """One that the users who run jobs can read, with a copy of programs/."""
    path = Path(tempfile.mkdtemp(dir=cache_dir("compat")))
    shutil.copytree(Path(__file__).parent / "programs", path / "programs")
    for each in (path, *path.rglob("*")):
        each.chmod(0o755)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="session")
def installations(folder, installation):
    return Pair(released.install(folder / "released"), installation)


@pytest.fixture(scope="module")
def module_clusters(request, folder, installations, start_module_cluster):
    def start(name, installed):
        gpus = SimulatedGpus(folder / f"gpus-{request.path.stem}-{name}", [16384, 8192], context_mib=512)
        return start_module_cluster(
            RELEASED_DEFAULT, gpus=gpus, installation=installed, layouts=[Layout.of([("a100", 4), ("t4", 2)])]
        )

    return Pair(*map(start, Pair._fields, installations))


@pytest.fixture
def clusters(module_clusters):
    """Simulated GPUs: 16 GiB in 4 shards, and 8 GiB in 2. Both run the same jobs, so their job ids match."""
    yield module_clusters
    for cluster in module_clusters:
        cluster.configure(RELEASED_DEFAULT)
        cluster.run("scancel", "--partition=gpu", user="root")
        cluster.wait_until_empty()
