"""The driver layer through real `srun`: real frameworks, and NVIDIA's own bindings, on simulated GPUs."""

import contextlib
import json
import subprocess

import pytest

from tests.cluster.shorthand import slurm_release
from tests.helpers.clusters import wait_for
from tests.helpers.simgpu import MIB
from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH
from tests.jobs.frameworks.jobs import MEMORY, OFF, SHARD

CONTEXT = 512
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
NO_FRAMEWORK = """
import json, sys
from cuda.bindings import driver

def fill(device):
    assert not driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(device)[1])[0]
    ways = [driver.cuMemAlloc, lambda size: driver.cuMemAllocAsync(size, 0)]
    for pieces in range(int(sys.argv[1]) // 256):
        status, _ = ways[pieces % 2](256 << 20)
        if status:
            assert status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            return pieces * 256
    return int(sys.argv[1])

driver.cuInit(0)
print(json.dumps({"held": [fill(device) for device in range(driver.cuDeviceGetCount()[1])]}), flush=True)
sys.stdin.read()
"""


def bindings(most):
    return [environments.python("cuda-bindings"), "-c", NO_FRAMEWORK, str(most)]


@pytest.fixture(scope="module")
def two_gpus(start_jobs):
    spread = {"SelectTypeParameters": "CR_Core,MULTIPLE_SHARING_GRES_PJ"}
    conf = spread if slurm_release() >= (23, 11) else {}
    return start_jobs("layers=driver", count=2, context_mib=CONTEXT, slurm_conf=conf)


@pytest.fixture
def jobs(two_gpus):
    two_gpus.cluster.configure("layers=driver")
    two_gpus.gpus.reset_peaks()
    return two_gpus


@pytest.fixture
def start_step(jobs):
    """Starts overlapping steps in one job of 2 shards. Each holds its memory until the test ends."""
    with contextlib.ExitStack() as running:
        allocation = []

        def start(command, *options):
            if not allocation:
                allocation.append(jobs.cluster.hold("--gres=shard:2"))
                running.callback(jobs.cluster.cancel, *allocation)
            srun = ["srun", "--jobid", *allocation, "--overlap", *options]
            step = jobs.cluster.popen(*srun, *command, env=ON_DEMAND, stdin=subprocess.PIPE)
            return running.enter_context(step)

        yield start


def got(step):
    line = step.stdout.readline()
    assert line, step.stderr.read()
    return sum(json.loads(line)["held"])


@pytest.mark.parametrize("layers", ["driver", "env,python,driver"])
def test_three_frameworks_and_a_program_with_none_stay_within_one_budget(jobs, start_step, layers):
    jobs.cluster.configure(f"layers={layers}")
    modest = [start_step(jobs.command(name, "--most", "1024", "--hold")) for name in ("jax", "tensorflow")]
    modest.append(start_step(bindings(1024)))
    assert [got(step) for step in modest] == [1024] * 3
    greedy = start_step(jobs.command(NEW_TORCH, "--most", str(MEMORY), "--hold"))
    assert 0 < got(greedy) <= 3072
    room = MEMORY // 2
    assert room - 256 < (jobs.gpus.peak(0) + jobs.gpus.peak(1)) / MIB <= room


def test_a_step_is_held_to_its_own_shards_and_a_killed_one_leaves_its_memory(jobs, start_step):
    small = start_step(bindings(MEMORY), "--gres=shard:1")
    assert got(small) == CAP
    assert got(start_step(bindings(1024))) == 1024
    (card,) = [card for card in (0, 1) if jobs.gpus.used(card)]
    small.terminate()  # srun kills its tasks
    wait_for(lambda: jobs.gpus.used(card) == (CONTEXT + 1024) * MIB)
    assert got(start_step(bindings(MEMORY))) == MEMORY // 2 - 2 * CONTEXT - 1024


@pytest.mark.parametrize(
    ("name", "allocator"),
    [
        (OLD_TORCH, ""),
        (NEW_TORCH, "expandable_segments:True"),
        (NEW_TORCH, "backend:cudaMallocAsync"),
    ],
)
def test_pytorch_gets_its_own_error_whichever_allocator_it_uses(jobs, name, allocator):
    run = jobs.run(*jobs.command(name), env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    (result,) = results(run)
    assert result["errors"] == ["OutOfMemoryError"]
    assert CAP - 256 <= result["held"][0] <= run.peak - CONTEXT <= CAP
    assert run.stderr.count("this job's budget there is 4 GiB (1 of 4 shards)") == 1


def test_with_every_layer_on_a_framework_reaches_its_cap_and_is_not_capped_twice(jobs):
    jobs.cluster.configure("layers=env,python,driver")
    run = jobs.run(*jobs.command(NEW_TORCH))
    assert results(run)[0]["held"] == [CAP]
    assert "refused" not in run.stderr


def test_a_job_that_opts_out_is_not_held(jobs):
    assert json.loads(jobs.cluster.run(*SHARD, OFF, *bindings(8192)).stdout) == {"held": [8192]}


@pytest.mark.skipif(slurm_release() < (23, 11), reason="shards of two GPUs in one job need Slurm 23.11")
def test_unequal_shares_stay_with_their_gpus_when_a_script_reorders_them(jobs):
    whole, half = MEMORY - CONTEXT, MEMORY // 2 - CONTEXT
    orders = {"0,1": [whole, half], "1,0": [half, whole], "1": [half], jobs.gpus.uuids[1]: [half]}
    for order, held in orders.items():
        script = ["env", f"CUDA_VISIBLE_DEVICES={order}", *bindings(MEMORY)]
        run = jobs.cluster.run("srun", "--gres=shard:6", *script)
        assert json.loads(run.stdout or "null") == {"held": held}, run.stderr
