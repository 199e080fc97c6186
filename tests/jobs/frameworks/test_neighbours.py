"""Two jobs share one simulated GPU: a greedy one, then a neighbour that keeps to its share.

A context takes nothing there, so under the driver layer a job gets its whole budget.
"""

import json
import subprocess

import pytest

from tests.jobs.frameworks.cases import CAP, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH
from tests.jobs.frameworks.jobs import MEMORY, SHARD

NEEDED = 3072


@pytest.mark.parametrize(
    ("settings", "name", "greedy_gets", "neighbour_gets"),
    [
        pytest.param(None, NEW_TORCH, MEMORY, 0, id="without the plugin it starves"),
        pytest.param("", NEW_TORCH, MEMORY // 4, NEEDED, id="with the plugin it finishes"),
        pytest.param("", OLD_TORCH, MEMORY // 4, NEEDED, id="also beside PyTorch 2.8"),
        pytest.param("layers=env", NEW_TORCH, CAP, NEEDED, id="also by the variables alone"),
        pytest.param("layers=python", NEW_TORCH, CAP, NEEDED, id="also by the hook alone"),
    ],
)
def test_the_neighbour_of_a_greedy_job(shared_gpu, settings, name, greedy_gets, neighbour_gets):
    cluster = shared_gpu.cluster
    cluster.configure(settings)
    wants_everything = shared_gpu.command(name, "--most", str(2 * MEMORY), "--hold")
    with cluster.popen(*SHARD, *wants_everything, stdin=subprocess.PIPE) as greedy:
        first = json.loads(greedy.stdout.readline())
        (second,) = results(cluster.run(*SHARD, *shared_gpu.command(name, "--most", str(NEEDED))))
        greedy.communicate("")
    assert (first["held"], first["errors"]) == ([greedy_gets], ["OutOfMemoryError"])
    assert second["held"] == [neighbour_gets]
    assert second["errors"] == [None if neighbour_gets else "OutOfMemoryError"]


@pytest.fixture(scope="module")
def shared_gpu(start_jobs):
    return start_jobs(count=1)
