"""What `make test-gpu` runs the table with, tried over the simulated card. No real GPU is used here."""

import os

import pytest

from tests.hardware.conftest import RealGpu
from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.jobs.everyday.outcomes import check
from tests.jobs.everyday.real import RealNode
from tests.jobs.everyday.rows import ROWS
from tests.jobs.everyday.simulated import CONTEXT, MEMORY
from tests.jobs.frameworks import environments


@pytest.fixture
def gpus(public_path, monkeypatch):
    made = SimulatedGpus(public_path / "gpus", [MEMORY], context_mib=CONTEXT)
    monkeypatch.setenv("PATH", f"{made.folder}:{os.environ['PATH']}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(made.folder))
    return made


def test_the_peak_that_nvidia_smi_gives_is_the_cards_own(gpus, start_cluster, public_path):
    gpu, python = RealGpu(gpus.uuids[0], MEMORY, "simulated"), environments.python(environments.NEW_TORCH)
    node = RealNode(start_cluster, public_path, gpu, 0, python)
    assert node.card.budget == 4096
    row = ROWS["Several processes: Three srun --overlap steps of 3000 MiB"]
    job, control = node.beside_control(row)
    check(row, node.card, job, control)
    assert control.peak == gpus.peak() // MIB
    assert node.lacks(row) == ""
    assert node.lacks(ROWS["Sized by the card: Lightning's batch size finder"]) == "it needs lightning"
