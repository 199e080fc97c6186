"""When `make test-gpu` refuses to run or to pass, tried over a simulated card. No real GPU is used here."""

import os
import subprocess
import sys
from pathlib import Path

from tests.helpers.clusters import CHECKOUT
from tests.helpers.simgpu import SimulatedGpus


def make_test_gpu(gpus, chosen="test_processes_share_one_budget"):
    env = {**os.environ, **gpus.env()}
    env["PATH"] = f"{gpus.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    flags = f"PYTEST_FLAGS=--report {gpus.folder}/report -k '{chosen}'"
    return subprocess.run(["make", "test-gpu", flags], cwd=CHECKOUT, env=env, capture_output=True, text=True)


def test_nothing_is_allocated_while_any_card_is_in_use(tmp_path):
    gpus = SimulatedGpus(tmp_path / "gpus", [16384] * 2, context_mib=518, channel_mib=9)
    with gpus.pretend(os.getpid(), 100, gpu=1):
        refused = make_test_gpu(gpus)
    assert refused.returncode and f"the processes [{os.getpid()}] use; drain the node" in refused.stdout
    assert gpus.peak() == 0

    idle = make_test_gpu(gpus)
    assert idle.returncode == 0, idle.stdout
    assert gpus.peak() > 0


def test_a_run_in_which_every_check_is_skipped_fails(tmp_path):
    run = make_test_gpu(SimulatedGpus(tmp_path / "gpus", [8192]))
    assert run.returncode and "No check ran" in run.stdout and "need 12 GB" in run.stdout


def test_a_check_of_fairness_gets_its_slices_and_claims_nothing_of_a_card_that_runs_no_kernels(tmp_path):
    run = make_test_gpu(
        SimulatedGpus(tmp_path / "gpus", context_mib=518, channel_mib=9), "test_compute and four"
    )
    assert "the time slices are right, but this GPU runs no kernels" in run.stdout
    assert run.returncode and "No check ran" in run.stdout
