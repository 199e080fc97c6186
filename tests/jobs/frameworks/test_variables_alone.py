"""What `layers=env` holds in the real frameworks, through real srun."""

import pytest

from tests.helpers.cases import load
from tests.jobs.frameworks.cases import CAP, MOST, assert_holds, results
from tests.jobs.frameworks.environments import NEW_TORCH, selected
from tests.jobs.frameworks.jobs import MEMORY

IGNORE_THE_VARIABLES = ("torch-2.4", "torch-2.8", "torch-2.9", "tensorflow")
VALUES = load("alloc_conf")["cases"]
TAKEN = [case for case in VALUES if case["torch_2_10"].startswith("fraction=")]
ASYNC = [case["value"] for case in VALUES if "cudaMallocAsync" in case["value"]]


@pytest.fixture(scope="module")
def env_jobs(start_jobs):
    return start_jobs("layers=env")


@pytest.mark.parametrize("name", selected("torch", "jax", "tensorflow", "cupy"))
def test_the_variables_cap_the_frameworks_that_read_them_and_the_rest_still_run(env_jobs, ahead, name):
    capped, control = ahead(lambda name: env_jobs.beside_control(*env_jobs.command(name)))
    assert_holds(results(capped)[0]["held"][0], MOST if name in IGNORE_THE_VARIABLES else CAP)
    assert results(control)[0]["held"] == [MOST]
    if name == "tensorflow":
        assert capped.peak < 0.6 * MEMORY < control.peak  # it grows, instead of taking the card at once


@pytest.mark.parametrize("case", TAKEN, ids=lambda case: case["value"] or "empty")
def test_a_value_that_pytorch_takes_comes_out_capped_with_its_other_settings(env_jobs, ahead, case):
    def work(case):
        report = "torch.cuda.memory._snapshot()['allocator_settings']"
        command = env_jobs.command(NEW_TORCH, "--report", report)
        return env_jobs.run(*command, env={"PYTORCH_CUDA_ALLOC_CONF": case["value"]})

    (result,) = results(ahead(work))
    parsed = dict(word.split("=") for word in case["torch_2_10"].split())
    assert_holds(result["held"][0], min(CAP, float(parsed["fraction"]) * MEMORY))
    assert result["report"]["expandable_segments"] == (parsed["expandable"] == "1")
    assert max(result["report"]["max_split_size"] >> 20, -1) == int(parsed["max_split_mb"])


@pytest.mark.parametrize("value", ASYNC)
def test_the_async_backend_escapes_with_a_warning_and_the_hook_holds_it(env_jobs, jobs, ahead, value):
    def work(value):
        env = {"PYTORCH_CUDA_ALLOC_CONF": value}
        return [each.run(*each.command(NEW_TORCH), env=env) for each in (env_jobs, jobs)]

    alone, hooked = ahead(work)
    assert (results(alone)[0]["held"], results(hooked)[0]["held"]) == ([MOST], [CAP])
    assert ("escapes the cap" in alone.stderr, "escapes the cap" in hooked.stderr) == (True, False)
