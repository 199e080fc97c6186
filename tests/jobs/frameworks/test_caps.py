"""Real frameworks under `layers=env,python`, through real srun, each beside an opted-out control."""

import pytest

from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, CASES, LOWER, MOST, assert_holds, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH, selected
from tests.jobs.frameworks.jobs import MEMORY, framework_of

GRANULE = 20  # MiB: PyTorch checks its limit before it rounds an expandable segment up to this
ROWS = [
    pytest.param(name, case, id=f"{name}: {case.claim}")
    for case in CASES
    for name in selected(case.framework)
]


def held(run):
    return [sum(result["held"]) for result in results(run)]


@pytest.mark.parametrize(("name", "case"), ROWS)
def test_a_job_is_held_to_its_cap_whatever_it_does(jobs, ahead, name, case):
    def work(name, case):
        return jobs.beside_control(*case.command(environments.python(name), jobs.probe, MEMORY))

    capped, control = ahead(work)
    case.check(capped, control)
    if case.limit < MOST:
        assert case.limit - 256 <= capped.peak <= case.limit + GRANULE


@pytest.mark.parametrize("name", selected("torch"))
def test_setdefault_gives_pytorch_a_lower_fraction_that_older_versions_would_ignore(jobs, ahead, name):
    before = f"os.environ.setdefault('PYTORCH_ALLOC_CONF', 'per_process_memory_fraction:{LOWER / MEMORY}')"
    assert held(ahead(lambda name: jobs.run(*jobs.command(name, "--before", before)))) == [LOWER]


def test_setdefault_gives_pytorch_its_settings_within_the_cap(jobs):
    before = "os.environ.setdefault('PYTORCH_ALLOC_CONF', 'expandable_segments:True')"
    report = "torch.cuda.memory_snapshot()[0]['is_expandable']"
    runs = jobs.beside_control(*jobs.command(NEW_TORCH, "--before", before, "--report", report))
    for run, limit in zip(runs, (CAP, MOST)):
        (result,) = results(run)
        assert_holds(result["held"][0], limit)
        assert result["report"] is True


@pytest.mark.parametrize(("flags", "each"), [((), 1536), (("--shardguard=procs=1",), CAP)])
def test_torchrun_workers_on_one_gpu_divide_its_part_unless_procs_was_given(jobs, ahead, flags, each):
    python, *program = jobs.command(OLD_TORCH)
    torchrun = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = ahead(lambda flags, each: jobs.run(*flags, *torchrun, *program))
    assert held(run) == [each, each]
    assert run.stderr.count("shardguard: 2 workers share the GPU, so each may use 1.5 GiB") == (not flags)


def test_tasks_that_export_torchruns_variables_themselves_are_not_divided_twice(jobs):
    runs = jobs.beside_control("--ntasks=2", "env", "LOCAL_WORLD_SIZE=2", *jobs.command(OLD_TORCH))
    assert [held(run) for run in runs] == [[1536, 1536], [MOST, MOST]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_process_inherits_the_cap(jobs, ahead, method):
    def work(method):
        python = environments.python(OLD_TORCH)
        program = f"""
import multiprocessing, probe, sys, torch
sys.argv[1:] = ["torch"]
worker = multiprocessing.get_context("{method}").Process(target=probe.main)
worker.start()
worker.join()
"""
        return jobs.beside_control(python, "-c", program)

    assert [held(run) for run in ahead(work)] == [[CAP], [MOST]]


@pytest.mark.parametrize("name", selected("torch", "jax", "tensorflow", "cupy"))
def test_an_import_does_not_start_the_driver(jobs, ahead, name):
    """A forked worker could not use the GPU otherwise."""
    not_started = "ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3"

    def work(name):
        program = f"import ctypes, {framework_of(name)}; print({not_started})"
        return jobs.run(environments.python(name), "-c", program)

    assert ahead(work).stdout == "True\n"


def test_python_that_ignores_pythonpath_escapes_on_old_pytorch_only(jobs):
    commands = (jobs.command(name) for name in (OLD_TORCH, NEW_TORCH))
    assert [held(jobs.run(python, "-I", *rest)) for python, *rest in commands] == [[MOST], [CAP]]
