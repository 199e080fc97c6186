"""The everyday jobs on a real GPU, through a sandbox's `sbatch`, with the programs that this machine has."""

import re

import pytest

from tests.jobs.everyday.outcomes import SIZES_ITSELF
from tests.jobs.everyday.rows import ROWS, TRAINING

SIZING = {name: row for name, row in ROWS.items() if row.outcome is SIZES_ITSELF}
OTHERS = {name: row for name, row in ROWS.items() if name not in SIZING}


@pytest.mark.parametrize("row", SIZING.values(), ids=SIZING)
def test_a_job_that_sizes_itself_adapts(node, row, is_control):
    node.check(row, is_control)


@pytest.mark.parametrize("row", OTHERS.values(), ids=OTHERS)
def test_an_everyday_job_has_its_outcome(node, row, is_control):
    node.check(row, is_control)


def test_training_lowers_the_loss_as_it_does_without_shardguard(kernels, node):
    node.need_for(TRAINING)
    runs = node.run(TRAINING), node.control(TRAINING)
    job, control = (
        [*map(float, re.search(r"loss went from (\S+) to (\S+)", run.output).groups())] for run in runs
    )
    assert job[1] < job[0]
    assert job == pytest.approx(control, rel=1e-3)
