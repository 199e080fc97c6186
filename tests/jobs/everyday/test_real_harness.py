"""What `make test-gpu` runs the table with, tried over the simulated card. No real GPU is used here."""

import ctypes
import os

import pytest

from tests.hardware import machine
from tests.hardware.node import RealNode
from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.jobs.everyday.outcomes import check
from tests.jobs.everyday.rows import ROWS
from tests.jobs.everyday.simulated import CONTEXT, MEMORY
from tests.jobs.frameworks import environments


@pytest.fixture
def gpus(public_path, monkeypatch):
    made = SimulatedGpus(public_path / "gpus", [MEMORY], context_mib=CONTEXT)
    monkeypatch.setenv("PATH", f"{made.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(made.folder))
    ctypes.CDLL(made.folder / "libnvidia-ml.so.1")  # this process has already read LD_LIBRARY_PATH
    return made


def test_the_peak_is_the_jobs_own_beside_another_user_of_the_card(gpus, start_cluster, public_path):
    gpu, python = machine.Gpu(gpus.uuids[0], MEMORY, "simulated"), environments.python(environments.NEW_TORCH)
    cluster = machine.wait_for_inventory(start_cluster(layouts=[gpu.layout(gpu.shards)]))
    node = RealNode(cluster, public_path, gpu, python)
    assert node.card.budget == 4096
    row = ROWS["Several processes: Three srun --overlap steps of 3000 MiB"]
    node.need_for(row)
    with gpus.pretend(os.getpid(), 1000):
        job, control = node.run(row), node.control(row)
    check(row, node.card, job, control)
    assert control.peak == gpus.peak() // MIB - 1000
    with pytest.raises(pytest.skip.Exception, match="it needs lightning"):
        node.need_for(ROWS["Sized by the card: Lightning's batch size finder"])
