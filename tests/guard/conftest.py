import pytest

from tests.guard.job import Job, share
from tests.guard.toolchain import NATIVE
from tests.helpers.simgpu import SimulatedGpus


@pytest.fixture
def toolchain():
    return NATIVE


@pytest.fixture
def gpus(tmp_path, toolchain):
    return SimulatedGpus(tmp_path / "gpus", [4096, 8192], context_mib=128, cc=toolchain.cc)


@pytest.fixture
def job(tmp_path, toolchain, gpus):
    """It holds 1024 MiB of the first simulated GPU and 4096 MiB of the second. A context costs 128 MiB."""
    shares = [share("0", gpus.uuids[0], 4096), share("1", gpus.uuids[1], 8192, job=2)]
    job = Job(tmp_path, toolchain, shares, 128, gpus.env())
    yield job
    job.end()


@pytest.fixture
def other_gpus(job, tmp_path, toolchain):
    """Gives the job's later processes simulated GPUs with these options."""

    def make(sizes=(4096, 8192), **options):
        cards = SimulatedGpus(tmp_path / "other", sizes, cc=toolchain.cc, **{"context_mib": 128, **options})
        job.driver_env = cards.env()
        return cards

    return make
