"""The everyday jobs on a real GPU, through a sandbox's `sbatch`, with the programs that this Python has."""

import re
import shutil
import subprocess

import pytest

from tests.jobs.everyday.outcomes import check
from tests.jobs.everyday.real import RealNode
from tests.jobs.everyday.rows import ROWS, TRAINING

pytestmark = pytest.mark.skipif(not shutil.which("srun"), reason="Slurm is not installed")


@pytest.fixture(scope="module")
def node(real_gpu, start_module_cluster, public_module_path):
    listing = subprocess.check_output(["nvidia-smi", "-q", "-i", real_gpu.uuid], text=True)
    minor = int(re.search(r"Minor Number *: (\d+)", listing)[1])
    return RealNode(start_module_cluster, public_module_path, real_gpu, minor)


def beside_control(node, row):
    if reason := node.lacks(row):
        pytest.skip(reason)
    return node.beside_control(row)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_an_everyday_job_has_its_outcome(node, row):
    check(row, node.card, *beside_control(node, row))


def test_training_lowers_the_loss_as_it_does_without_shardguard(node):
    runs = beside_control(node, TRAINING)
    job, control = (
        [*map(float, re.search(r"loss went from (\S+) to (\S+)", run.output).groups())] for run in runs
    )
    assert job[1] < job[0]
    assert job == pytest.approx(control, rel=1e-3)
