"""The everyday jobs, through real `sbatch`, on a simulated card."""

import pytest

from tests.helpers.quick import slow
from tests.jobs.everyday.outcomes import check
from tests.jobs.everyday.rows import ROWS
from tests.jobs.everyday.simulated import SimulatedNode


@pytest.fixture(scope="module")
def node(start_module_cluster, public_module_path):
    return SimulatedNode(start_module_cluster, public_module_path)


@pytest.mark.parametrize(
    "row", [pytest.param(row, id=name, marks=[] if row.quick else slow) for name, row in ROWS.items()]
)
def test_an_everyday_job_has_its_outcome(node, row):
    check(row, node.card, *node.beside_control(row))
