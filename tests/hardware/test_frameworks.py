"""The frameworks' cases on a real GPU, in the environment that the policy writes for a step."""

import os
import subprocess
from pathlib import Path

import pytest

import shardguard
from shardguard.layers.apply import apply_layers
from shardguard.layers.files import Files
from shardguard.plan import MIB, Gpu, Plan
from shardguard.settings import Settings
from tests.hardware.machine import PYTHON, need
from tests.hardware.node import ON_DEMAND
from tests.jobs.everyday.rows import TORCHRUN
from tests.jobs.frameworks import probe
from tests.jobs.frameworks.cases import CAP, CASES, MOST, assert_holds, results

HAS_CONTEXT = "torch._C._cuda_hasPrimaryContext(0)"


def plain_env(gpu):
    return {**os.environ, **ON_DEMAND, "CUDA_VISIBLE_DEVICES": gpu.uuid}


def plan_for(gpu):
    """One shard of about 4 GiB, with the headroom that leaves exactly CAP."""
    memory, shards = gpu.memory_mib * MIB, gpu.memory_mib // 4096
    return Plan("0", memory // shards - CAP * MIB, False, [Gpu(gpu.uuid, gpu.uuid, memory, shards, 1, 1, 1)])


def capped_env(gpu, layers="env,python", plan=None):
    env = plain_env(gpu)
    settings = Settings([f"layers={layers}"])
    apply_layers(env, plan or plan_for(gpu), settings.layers, Files(str(Path(shardguard.__file__).parent)))
    return env


def run(command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)


def run_probe(env, framework, *options):
    need(framework)
    (result,) = results(run([PYTHON, probe.__file__, framework, *options], env))
    return result


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.framework}: {case.claim}")
def test_a_job_is_held_to_its_cap_whatever_it_does(real_gpu, case):
    need(case.framework)
    command = case.command(PYTHON, probe.__file__, real_gpu.memory_mib)
    case.check(run(command, capped_env(real_gpu)), run(command, plain_env(real_gpu)))


@pytest.mark.parametrize("framework", ["torch", "jax", "cupy"])
def test_the_variables_alone_cap(real_gpu, framework):
    report = "torch.__version__ >= '2.10'" if framework == "torch" else "True"
    result = run_probe(capped_env(real_gpu, "env"), framework, "--report", report)
    assert_holds(result["held"][0], CAP if result["report"] else MOST)


@pytest.mark.parametrize("framework", probe.FRAMEWORKS)
def test_the_hook_alone_finds_the_gpu_by_its_uuid_and_asks_its_size(real_gpu, framework):
    plan = plan_for(real_gpu)
    (gpu,) = plan.gpus
    gpu.id, gpu.memory = "", 0
    plan.gpus.insert(0, Gpu("0", "GPU-00000000-0000-0000-0000-000000000000", 0, 1000, 1, 1, 1))
    assert_holds(run_probe(capped_env(real_gpu, "python", plan), framework)["held"][0], CAP)


def test_two_torchrun_workers_divide_the_part(real_gpu, tmp_path, monkeypatch):
    need("torch")
    plan = plan_for(real_gpu)
    plan.headroom = 512 * MIB
    monkeypatch.chdir(tmp_path)
    torchrun = [PYTHON if word == "python" else word for word in TORCHRUN.split()] + ["--nproc-per-node=2"]
    first, second = results(run([*torchrun, probe.__file__, "torch"], capped_env(real_gpu, plan=plan)))
    for result in (first, second):
        assert_holds(result["held"][0], real_gpu.memory_mib // plan.gpus[0].total // 2 - 512)


def test_asking_about_the_gpu_leaves_no_context(real_gpu):
    need("torch")
    program = f"import torch; torch.cuda.get_device_name(); print({HAS_CONTEXT})"
    assert run([PYTHON, "-c", program], capped_env(real_gpu)).stdout == "False\n"


def test_pytorch_computes_after_the_hook_has_destroyed_a_context_that_the_setter_made(kernels, real_gpu):
    """Only PyTorch before 2.10 makes one, so the setter is given a call that does so in every version."""
    before = """
import torch
pytorch = sys.modules["_shardguard.hook.pytorch"]
made = []
def setter():
    torch.cuda.cudart().cudaMemGetInfo(0)
    made.append(torch._C._cuda_hasPrimaryContext(0))
torch.cuda.init()
pytorch.set_leaving_no_context(setter, 0, resettable=True)
made.append(torch._C._cuda_hasPrimaryContext(0))
ones = torch.ones(64, 64, device="cuda")
made.append((ones @ ones).sum().item())
"""
    result = run_probe(capped_env(real_gpu), "torch", "--before", before, "--report", "made")
    assert result["report"] == [True, False, 64**3]
    assert_holds(result["held"][0], CAP)


@pytest.mark.parametrize(
    ("framework", "ones"),
    [
        ("torch", "torch.ones(9, 9, device='cuda')"),
        ("torch", "torch.compile(torch.abs, backend='eager')(torch.ones(9, 9, device='cuda'))"),
        ("jax", "jax.numpy.ones((9, 9))"),
        ("tensorflow", "tensorflow.ones((9, 9))"),
        ("cupy", "cupy.ones((9, 9))"),
    ],
)
def test_a_program_that_fits_computes_as_before(kernels, real_gpu, framework, ones):
    report = f"float(({ones} @ {ones})[0, 0])"
    result = run_probe(capped_env(real_gpu), framework, "--most", "1024", "--report", report)
    assert (result["held"], result["report"]) == ([1024], 9)


@pytest.mark.parametrize("allocator", ["bfc", "vmm", "cuda_async", "address"])
def test_the_hook_speaks_of_exactly_those_jax_allocators_that_escape(real_gpu, allocator):
    need("jax")
    env = {**capped_env(real_gpu), "XLA_PYTHON_CLIENT_ALLOCATOR": allocator}
    finished = run([PYTHON, probe.__file__, "jax"], env)
    if "XLA_PYTHON_CLIENT_ALLOCATOR env var must be" in finished.stderr:
        pytest.skip(f"this JAX has no {allocator} allocator")
    assert_holds(results(finished)[0]["held"][0], MOST if "JAX is not capped" in finished.stderr else CAP)
