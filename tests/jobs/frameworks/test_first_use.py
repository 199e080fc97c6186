"""Unusual ways to start a framework, under `layers=env,python`, each beside an opted-out control."""

import subprocess

import pytest

from tests.jobs.frameworks import environments
from tests.jobs.frameworks.cases import CAP, MOST, results
from tests.jobs.frameworks.environments import NEW_TORCH, OLD_TORCH
from tests.jobs.frameworks.jobs import MEMORY, SHARD

MIB = 1 << 20
HIDDEN = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}
# `take()` must be the program's first use of CUDA.
FILL = f"""
kept = []
try:
    while len(kept) < {MOST // 256}:
        kept.append(take())
except RuntimeError as error:
    assert "out of memory" in str(error), error
print(256 * len(kept))
"""
SCRIPT = """
import io, torch
class Taker(torch.nn.Module):
    def forward(self, device: torch.device, size: int):
        return torch.empty([size], dtype=torch.uint8, device={device})
file = io.BytesIO()
torch.jit.save(torch.jit.script(Taker()), file)
file.seek(0)
loaded = torch.jit.load(file)
take = lambda: loaded(torch.device("{argument}"), 256 << 20)
"""
FIRST_USES = {
    "a loaded script that names the GPU": SCRIPT.format(device="torch.device('cuda')", argument="cpu"),
    "a loaded script that is given the GPU": SCRIPT.format(device="device", argument="cuda:0"),
    "torch.ops": "import torch\n"
    "take = lambda: torch.ops.aten.empty([256 << 20], dtype=torch.uint8, device='cuda')",
}


def program(jobs, name, text):
    path = jobs.cluster.work / f"program-{abs(hash(text))}.py"  # TorchScript needs the source in a file
    path.write_text(text)
    path.chmod(0o644)
    return environments.python(name), path


def printed(runs):
    assert [run.returncode for run in runs] == [0] * len(runs), runs[0].stderr
    return [run.stdout.strip() for run in runs]


@pytest.mark.parametrize(
    ("name", "way"), [*((OLD_TORCH, way) for way in FIRST_USES), (NEW_TORCH, "torch.ops")], ids=str
)
def test_cuda_that_is_started_from_cpp_is_capped(jobs, ahead, name, way):
    runs = ahead(
        lambda name, way: jobs.beside_control(*program(jobs, name, FIRST_USES[way] + FILL), env=HIDDEN)
    )
    assert printed(runs) == [str(CAP), str(MOST)]


def test_scripts_and_operators_on_the_cpu_do_not_start_the_driver(jobs):
    text = SCRIPT.format(device="device", argument="cpu")
    text += """
import ctypes
take(), torch.ops.aten.empty([1], device="cpu")
print(ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())))
"""
    assert printed([jobs.run(*program(jobs, OLD_TORCH, text))]) == ["3"]  # CUDA_ERROR_NOT_INITIALIZED


RETRY = """
import sys, torch
take = lambda: torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
print(torch.cuda.get_device_name() if sys.argv[1:] else "", flush=True)
try:
    take()
except RuntimeError as error:
    print(str(error).splitlines()[0], flush=True)
sys.stdin.readline()
"""


@pytest.mark.parametrize("asks_first", [[], ["name"]], ids=["at once", "after a query"])
def test_old_pytorch_that_starts_on_a_full_card_is_capped_when_it_tries_again(jobs, public_path, asks_first):
    gpus = type(jobs.gpus)(public_path, [MEMORY] * 4, context_mib=300)
    command = [*SHARD, *program(jobs, OLD_TORCH, RETRY + FILL), *asks_first]
    with gpus.pretend(1, MEMORY):
        job = jobs.cluster.popen(*command, env=gpus.env(), stdin=subprocess.PIPE)
        assert job.stdout.readline().strip() == "Simulated GPU" * len(asks_first)
        assert "out of memory" in job.stdout.readline()
    output, errors = job.communicate("go\n", timeout=120)
    assert (output.strip(), "not capped" in errors) == (str(CAP), False), errors


def test_the_cap_holds_while_the_program_has_cleared_its_environment(jobs):
    before = "os.environ.clear()"
    (result,) = results(jobs.run(*jobs.command(OLD_TORCH, "--before", before, "--device", "0")))
    assert result["held"] == [CAP]


def test_old_pytorch_runs_capped_when_a_script_copies_the_new_variable_into_the_old_one(jobs):
    copy = 'export PYTORCH_CUDA_ALLOC_CONF=${PYTORCH_CUDA_ALLOC_CONF:-$PYTORCH_ALLOC_CONF}; exec "$@"'
    command = jobs.command(OLD_TORCH, "--report", "os.environ['PYTORCH_CUDA_ALLOC_CONF']")
    run = jobs.run("sh", "-c", copy, "-", *command, env={"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"})
    (result,) = results(run)
    assert (result["held"], result["report"]) == ([CAP], "max_split_size_mb:512")


@pytest.mark.parametrize("name", [OLD_TORCH, NEW_TORCH])
def test_pytorch_reports_as_free_what_the_cap_leaves(jobs, ahead, name):
    text = """
import torch
kept = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
ways = [torch.cuda.mem_get_info, getattr(torch.accelerator, "get_memory_info", torch.cuda.mem_get_info)]
print(*{tuple(size >> 20 for size in way(0)) for way in ways})
"""
    runs = ahead(lambda name: jobs.beside_control(*program(jobs, name, text)))
    assert printed(runs) == [str((CAP - 1024, MEMORY)), str((MEMORY - 1024, MEMORY))]


FOLDING = {"TF_FORCE_UNIFIED_MEMORY": "1", "XLA_PYTHON_CLIENT_MEM_FRACTION": "4.0"}


@pytest.mark.parametrize("where", ["at launch", "in Python"])
def test_jax_with_unified_memory_stays_within_its_cap_and_is_told_why_it_cannot_spill(jobs, ahead, where):
    def work(where):
        if where == "at launch":
            return jobs.run(*jobs.command("jax"), env=FOLDING)
        return jobs.run(*jobs.command("jax", "--before", f"os.environ.update({FOLDING})"))

    run = ahead(work)
    assert CAP - 256 <= results(run)[0]["held"][0] <= run.peak <= CAP
    assert run.stderr.count("TF_FORCE_UNIFIED_MEMORY is turned off") == 1
