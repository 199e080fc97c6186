"""Real frameworks under a line with no settings: on the visible card, and where a layer is lost."""

import itertools

import pytest

from simulator.cards import Kernel
from tests.cluster.shorthand import said
from tests.helpers.quick import slow
from tests.helpers.simgpu import SimulatedGpus
from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH
from tests.jobs.frameworks.jobs import MEMORY

CONTEXT, VISIBLE = 512, 4096 - 900
TORCHES = [OLD_TORCH, NEW_TORCH]
SET = "torch.cuda.set_per_process_memory_fraction"
FRACTION = "per_process_memory_fraction"


@pytest.fixture(scope="module")
def jobs(start_jobs):
    return start_jobs(count=1, context_mib=CONTEXT)


def command(jobs, name, *options, python=()):
    program, *rest = jobs.command(name, "--step", "64", *options)
    return [program, *python, *rest]


def held(run):
    return sum(results(run)[0]["held"])


@pytest.mark.parametrize(
    ("after", "mib"),
    [
        ("", CAP),
        (f"{SET}(0.25)", CAP),
        (f"{SET}(0.125)", 2048),
        pytest.param(f"{SET}(1.0)", CAP, marks=slow),
        pytest.param(f"{SET}(float(os.environ['SHARDGUARD_FRACTION']))", CAP, marks=slow),
    ],
)
@pytest.mark.parametrize("name", TORCHES)
def test_pytorchs_own_fraction_is_of_the_real_card_up_to_its_cap(jobs, ahead, name, after, mib):
    report = "torch.cuda.get_device_properties(0).total_memory >> 20"
    run = ahead(lambda name, after, mib: jobs.run(*command(jobs, name, "--after", after, "--report", report)))
    assert (held(run), results(run)[0]["report"], run.peak) == (mib, VISIBLE, mib + CONTEXT)


WITHOUT_HOOK = ("-I",)
OWN_LIMITS = {
    "PyTorch": (NEW_TORCH, f"PYTORCH_ALLOC_CONF={FRACTION}:0.125"),
    "JAX": ("jax", "XLA_PYTHON_CLIENT_MEM_FRACTION=.125"),
    "CuPy": ("cupy", "CUPY_GPU_MEMORY_LIMIT=12.5%"),
}


@pytest.mark.parametrize("python", [(), WITHOUT_HOOK], ids=["hook", "no hook"])
@pytest.mark.parametrize("row", ["PyTorch", "JAX", pytest.param("CuPy", marks=slow)])
def test_so_is_one_that_a_script_exports(jobs, ahead, row, python):
    def work(row, python):
        name, variable = OWN_LIMITS[row]
        return jobs.run("env", variable, *command(jobs, name, python=python))

    assert held(ahead(work)) == 2048


@slow
def test_and_tensorflows(jobs):
    config = "v1.ConfigProto(gpu_options={'per_process_gpu_memory_fraction': 0.125})"
    after = f"v1 = tensorflow.compat.v1; v1.Session(config={config})"
    assert 2048 - 64 <= held(jobs.run(*command(jobs, "tensorflow", "--after", after))) <= 2048


@pytest.mark.parametrize(
    ("name", "python"),
    [("jax", ()), ("jax", WITHOUT_HOOK), pytest.param("tensorflow", (), marks=slow)],
    ids=str,
)
def test_a_framework_that_never_gives_memory_back_leaves_the_reserve(jobs, ahead, name, python):
    run = ahead(lambda name, python: jobs.run(*command(jobs, name, python=python)))
    assert VISIBLE - 256 <= held(run) <= run.peak - CONTEXT <= VISIBLE + 2


@pytest.mark.parametrize(
    ("name", "python"), [(OLD_TORCH, ()), (NEW_TORCH, ()), (NEW_TORCH, WITHOUT_HOOK)], ids=str
)
def test_no_share_is_applied_twice_to_one_of_two_processes(jobs, ahead, name, python):
    def work(name, python):
        return jobs.run("--shardguard=procs=2", "sh", "-c", '"$@"', "-", *command(jobs, name, python=python))

    assert held(ahead(work)) == 1536


# An empty record has the library pass an environment on as it is.
LOSSES = {
    "env": ["env", "-u", "PYTORCH_ALLOC_CONF"],
    "library": ["sh", "-c", 'SHARDGUARD_WROTE= PYTHONPATH=$0 exec "$@"', "{hook}"],
    "library and hook": ["env", "SHARDGUARD_WROTE="],
}


@pytest.mark.parametrize(
    ("lost", "name"), [*itertools.product(("env", "library"), TORCHES), ("library and hook", NEW_TORCH)]
)
def test_where_layers_are_lost_the_others_hold_pytorch_to_its_cap(jobs, ahead, installation, lost, name):
    def work(lost, name):
        start = [word.format(hook=installation.packages / "shardguard/hook/site") for word in LOSSES[lost]]
        report = "'libshardguard' in open('/proc/self/maps').read()"
        return jobs.run(*start, *command(jobs, name, "--report", report))

    run = ahead(work)
    assert (held(run), results(run)[0]["report"]) == (CAP, "library" not in lost)


@pytest.mark.parametrize(
    ("name", "python", "kernel", "settings"),
    [
        (OLD_TORCH, (), Kernel(has_device=False), ""),
        (NEW_TORCH, WITHOUT_HOOK, Kernel(video_class=0x99), ""),
        pytest.param(NEW_TORCH, (), Kernel(video_class=0x99), "expandable_segments:True", marks=slow),
        pytest.param(NEW_TORCH, (), Kernel(video_class=0x99), "backend:cudaMallocAsync", marks=slow),
    ],
    ids=["old", "no hook", "expandable", "asynchronous"],
)
def test_with_a_kernel_driver_that_the_library_does_not_know_pytorch_is_still_held(
    jobs, public_path, name, python, kernel, settings
):
    gpus = SimulatedGpus(public_path, [MEMORY], context_mib=CONTEXT, kernel=kernel)
    run = jobs.run(*command(jobs, name, python=python), env={**gpus.env(), "PYTORCH_ALLOC_CONF": settings})
    assert CAP - 64 <= held(run) <= CAP and "cannot count this process's GPU memory" in run.stderr


@slow
def test_jaxs_error_names_the_cap_that_leaves_the_reserve(jobs):
    program = "import jax, numpy; jax.device_put(numpy.zeros(3400 << 20, 'uint8')).block_until_ready()"
    failed = jobs.run(environments.python("jax"), "-c", program)
    (line,) = [line for line in said(failed.stderr) if "cap on GPU" in line]
    assert "is 3.12 GiB" in line and line.endswith("ask for --gres=shard:a100:2")
