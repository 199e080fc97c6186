"""What the real frameworks' out-of-memory errors say, and their jobs' receipts, on simulated 16 GiB GPUs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.cluster.shorthand import said
from tests.cluster.test_grow import Job
from tests.helpers.clusters import CHECKOUT, wait_for
from tests.helpers.quick import slow
from tests.jobs.frameworks import environments
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH
from tests.jobs.frameworks.jobs import framework_of

CAP = "shardguard: this process's cap on GPU 0 is 3.5 GiB (1 of 4 shards)"
FIVE = f"{CAP}; it needed at least 5 GiB; ask for --gres=shard:a100:2"
# `take(GIB)` gives so much memory on the GPU.
START = {
    "torch": "import torch\n"
    "take = lambda gib: torch.empty(int(gib * 2**30), dtype=torch.uint8, device='cuda')",
    "jax": "import jax, numpy\n"
    "take = lambda gib: jax.device_put(numpy.zeros(int(gib * 2**28), 'float32')).block_until_ready()",
    "tensorflow": "import tensorflow as tf\n"
    "take = lambda gib: tf.raw_ops.Empty(shape=[int(gib * 2**28)], dtype=tf.float32)",
    "cupy": "import cupy\ntake = lambda gib: cupy.empty(int(gib * 2**30), 'uint8')",
}
SEARCH = """
import pickle, traceback
def error_of(gib):
    try:
        take(gib)
    except RuntimeError as error:
        assert type(error) is torch.cuda.OutOfMemoryError and "shardguard" not in error.args[0]
        assert pickle.loads(pickle.dumps(error)).args == error.args
        return error
"""


@pytest.fixture(scope="module")
def shared_jobs(start_jobs):
    jobs = start_jobs(count=1, context_mib=512)
    Path(shutil.copy(CHECKOUT / "tests/cluster/take.py", jobs.cluster.work)).chmod(0o644)
    return jobs


@pytest.fixture
def per_process(shared_jobs):
    shared_jobs.cluster.configure("layers=env,python quiet=yes")
    return shared_jobs


@pytest.fixture
def default(shared_jobs):
    shared_jobs.cluster.configure("")
    return shared_jobs


def run(jobs, name, program, *flags, **options):
    start = START[framework_of(name)]
    return jobs.run(*flags, environments.python(name), "-c", f"{start}\n{program}", **options)


def quick_first(names):
    return [name if name in (OLD_TORCH, NEW_TORCH) else pytest.param(name, marks=slow) for name in names]


@pytest.mark.parametrize("name", quick_first(environments.selected("torch", "jax", "tensorflow", "cupy")))
def test_without_the_library_the_traceback_ends_in_the_request_that_would_do(per_process, name):
    failed = run(per_process, name, "kept = take(2); take(3)")
    assert (failed.returncode, said(failed.stderr)) == (1, [FIVE]), failed.stderr[-3000:]
    assert re.search(r"Error: .*\n+" + re.escape(FIVE), failed.stderr, re.DOTALL)


@slow
@pytest.mark.parametrize("name", environments.selected("torch", "jax", "tensorflow", "cupy"))
def test_that_request_does(per_process, name):
    advised = run(per_process, name, "kept = take(2); take(3)", FIVE.split()[-1])
    assert (advised.returncode, said(advised.stderr)) == (0, []), advised.stderr[-3000:]


def test_the_advice_follows_the_need_and_a_lower_limit_of_the_programs_own_gets_none(per_process):
    program = """
for gib in (7.4, 7.6, 12, 17):
    print(traceback.format_exception_only(error_of(gib))[-1].strip().split("; ")[-1])
torch.cuda.set_per_process_memory_fraction(0.05)
print(len(traceback.format_exception_only(error_of(2))))
"""
    result = run(per_process, NEW_TORCH, SEARCH + program)
    assert result.stdout.splitlines() == [
        "ask for --gres=shard:a100:2",
        "ask for --gres=shard:a100:3",
        "only a whole GPU would do: --gres=gpu:a100:1",
        "even the whole GPU is too small",
        "1",
    ], result.stderr
    assert said(result.stderr) == [], "the program has shown the errors itself"


def test_a_search_that_catches_its_errors_hears_one_line_at_its_exit(per_process):
    result = run(per_process, OLD_TORCH, SEARCH + "assert all(error_of(gib) for gib in range(60, 4, -1))")
    assert (result.returncode, result.stderr) == (0, FIVE + "\n")


@slow
def test_a_card_that_a_neighbour_has_filled_is_not_blamed_on_the_cap(per_process):
    with per_process.gpus.pretend(1, 15000):
        failed = run(per_process, NEW_TORCH, "take(2)", env=per_process.gpus.env())
    assert "OutOfMemoryError" in failed.stderr and said(failed.stderr) == []


@slow
@pytest.mark.parametrize("allocator", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_pytorchs_other_allocators_are_explained(per_process, allocator):
    failed = run(per_process, NEW_TORCH, "take(5)", env={"PYTORCH_ALLOC_CONF": allocator})
    assert said(failed.stderr) == [FIVE], failed.stderr


@slow
def test_tasks_that_divide_a_share_are_advised_together(per_process):
    failed = run(per_process, NEW_TORCH, "take(4)", "--shardguard=procs=2")
    assert said(failed.stderr) == [
        "shardguard: this process's cap on GPU 0 is 1.5 GiB (1 of 4 shards, divided among 2 processes); "
        "it needed at least 4 GiB; ask for --gres=shard:a100:3"
    ]


@slow
def test_a_notebook_shows_it_in_the_cells_output(per_process):
    program = f"""
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel()
reply = client.execute({START["torch"]!r} + "; take(5)", reply=True, timeout=200)["content"]
manager.shutdown_kernel()
print(reply["ename"], *reply["traceback"], sep="\\n")
"""
    home = {"HOME": str(per_process.cluster.work)}
    result = per_process.run(environments.python("more-tools"), "-c", program, env=home)
    assert result.stdout.startswith("OutOfMemoryError\n"), result.stderr
    assert said(result.stdout + result.stderr) == [FIVE]


def test_the_readme_shows_the_error_and_the_receipt_as_they_are_printed(default):
    readme = (CHECKOUT / "README.md").read_text()
    failed = run(default, NEW_TORCH, "kept = take(2); take(3)")
    spare = run(default, NEW_TORCH, "take(2.4)", "--gres=shard:3")
    lines = said(failed.stderr)[1:] + said(spare.stderr)[1:]
    assert lines == [
        "shardguard: refused 3 GiB on GPU 0: this job's budget there is 4 GiB (1 of 4 shards), and its "
        "processes hold 2.5 GiB, CUDA contexts included; it needed at least 5.5 GiB; "
        "ask for --gres=shard:a100:2",
        FIVE,
        "shardguard: peak 2.5 of 4 GiB; the job ran into its cap",
        "shardguard: peak 2.9 of 12 GiB; 1 shard would do (--gres=shard:a100:1)",
    ]
    assert "\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB. " in failed.stderr
    assert [line for line in lines if f"\n{line}\n" not in readme] == []
    refused = default.cluster.accounts()[-2]
    assert (refused.stopped, round(refused.need / 2**30, 1)) == (True, 5.5)


def test_a_refusal_by_the_driver_layer_is_in_pytorchs_error_too(default):
    """The process is within its cap, and another of the job's holds the rest."""
    program = """
import subprocess, sys
other = subprocess.Popen([sys.executable, "take.py", "+3000", "wait=never"], stdout=subprocess.PIPE)
other.stdout.readline()
for _ in range(20):
    error = error_of(2)
other.kill()
print(traceback.format_exception_only(error)[-1])
"""
    result = run(default, OLD_TORCH, SEARCH + program)
    _, refusal, receipt = said(result.stderr)
    assert refusal.startswith("shardguard: refused 2 GiB") and refusal.endswith("ask for --gres=shard:a100:2")
    assert said(result.stdout) == [refusal] and receipt.endswith("the job ran into its cap")


@slow
@pytest.mark.parametrize(
    ("name", "program", "env"),
    [
        ("jax", "take(0.1)", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_CLIENT_MEM_FRACTION": "0.1"}),
        (NEW_TORCH, "import sys; sys.modules['vllm'] = sys; take(torch.cuda.mem_get_info()[1] / 2**33)", {}),
    ],
    ids=["JAX preallocates", "a server takes a fraction"],
)
def test_a_job_that_sizes_itself_gets_no_advice(default, name, program, env):
    result = run(default, name, program, "--gres=shard:3", env=env)
    assert (result.returncode, said(result.stderr)[1:]) == (0, []), result.stderr
    assert 1024 < result.peak < 2200  # a tenth of the real card and a context are 2152 MiB


@slow
def test_a_job_gets_no_advice_after_a_process_that_dropped_the_library(default, installation):
    hook = installation.packages / "shardguard/hook/site"
    python = environments.python(NEW_TORCH)
    script = f'SHARDGUARD_WROTE= PYTHONPATH={hook} {python} -c "$0"; {python} take.py 100'
    result = default.run("--gres=shard:3", "sh", "-c", script, START["torch"] + "; take(9)")
    assert result.returncode == 0 and "would do" not in result.stderr and result.peak > 9000, result.stderr


@pytest.mark.parametrize("name", quick_first(environments.selected("torch", "jax", "tensorflow", "cupy")))
def test_a_batch_job_grows_by_what_its_framework_was_refused_unless_it_recovers(default, name):
    """Slurm delays the rerun by two minutes, so this reads the new request from the queue."""

    def request_after(program):
        python = shlex.join([str(environments.python(name)), "-c", f"{START[framework_of(name)]}\n{program}"])
        job = Job(default.cluster, "--gres=shard:1 --shardguard=grow", python)
        wait_for(lambda: job.runs() and job.field("State") in (["PENDING"], ["FAILED"]), 180)
        request = job.field("tres-per-node")[0]
        default.cluster.cancel(job.id)
        return request[len("gres:") :], job.output()

    request, output = request_after("kept = take(2); take(7)")
    assert request == "shard:3", output
    request, output = request_after("try: take(7)\nexcept Exception: kept = take(2)\nexit(1)")
    assert request == "shard:1", output
