"""What the simulator cannot show: real kernels and libraries, NVIDIA's tools, and indirect memory."""

import pytest

from tests.hardware import machine
from tests.hardware.runner import ControlFailed
from tests.jobs.everyday.outcomes import Outcome, finished, within
from tests.jobs.everyday.rows import Row


def _runs(row, card, job, control):
    """A refusal may be told, since libraries try for workspaces that they can do without."""
    finished(row, job)
    within(card, job)


def _held(row, card, job, control):
    within(card, job)
    assert job.peak, "NVML listed none of the job's processes"
    assert job.results("refused"), f"it was not refused with CUDA's usual error: {job.output[-200:]}"
    assert len(job.results("done") + job.results("refused")) == row.processes, "a process had another error"


RUNS, HELD = Outcome("runs", _runs), Outcome("held", _held)


def work(job, name, needs):
    return Row(job, RUNS, f"python work.py {name}", needs=needs)


def under(tool, options, sign):
    """The tool's output must show that it saw the kernel."""
    script = f"{tool} {options} ./indirect nothing >tool.out 2>&1\ncat tool.out\ngrep -qE '{sign}' tool.out"
    return Row(tool, RUNS, script, needs=tool)


WORK = [
    work("ResNet-50 with cuDNN's benchmark", "resnet", "torch torchvision"),
    work("torch.compile with CUDA graphs", "compiled", "torch triton"),
    work("LoRA and generation", "lora", "torch transformers peft"),
    work("Flax", "flax", "jax flax optax"),
    work("NCCL", "nccl", "torch"),
    work("CUDA IPC", "ipc", "torch"),
    work("Libraries first used near the cap", "late_libraries", "torch"),
    work("PyTorch's profiler", "profiler", "torch"),
    # Left to itself, ncu would lock the card's clocks.
    under(
        "ncu", "--clock-control none --cache-control none --metrics launch__grid_size", "launch__grid_size"
    ),
    under("compute-sanitizer", "--error-exitcode 1", "ERROR SUMMARY: 0 errors"),
    under(
        "cuda-gdb",
        "-batch -ex 'set cuda break_on_launch application' -ex run -ex continue",
        "CUDA (kernel|thread)",
    ),
]

MPS = """
mkdir mps; export CUDA_MPS_PIPE_DIRECTORY=$PWD/mps CUDA_MPS_LOG_DIRECTORY=$PWD/mps
nvidia-cuda-mps-control -d || { echo 'cannot run: the MPS daemon does not start'; exit; }
trap 'echo quit | timeout 20 nvidia-cuda-mps-control' EXIT
python driver.py mps_client & python driver.py mps_client; wait
echo get_server_list | nvidia-cuda-mps-control | grep -q '^[0-9]' || echo 'cannot run: no MPS server starts'
"""
INDIRECT = [
    Row("A kernel's large stack frame", HELD, "./indirect frame"),
    Row("A device heap", HELD, "./indirect heap"),
    Row("A graph's memory node", HELD, "./indirect node"),
    Row("Allocations captured in a graph", HELD, "./indirect captured"),
    Row("A green context", HELD, "python driver.py green"),
    Row("OpenCL", HELD, "python driver.py opencl"),
    Row("The clients of a job's own MPS daemon", HELD, MPS, needs="nvidia-cuda-mps-control", processes=2),
]


def compiled_for(row, node):
    if "./indirect" not in row.script:
        return []
    return [machine.nvcc(machine.PROGRAMS / "indirect.cu", node.folder / "indirect")]


@pytest.mark.parametrize("row", WORK, ids=lambda row: row.job)
def test_work_that_fits_runs(kernels, node, row, is_control):
    node.check(row, is_control, compiled_for(row, node))


@pytest.mark.parametrize("row", INDIRECT, ids=lambda row: row.job)
def test_memory_that_is_taken_indirectly_is_held(kernels, node, row):
    node.need_for(row)
    files = compiled_for(row, node)
    try:
        control = node.control(row, files)
    except AssertionError as error:
        raise ControlFailed(error) from error
    if control.peak <= node.card.budget:
        raise ControlFailed(f"NVML shows only {control.peak} MiB for it")
    job = node.run(row, files=files)
    print(f"==== job: status {job.status}, peak {job.peak} MiB\n{job.output[-5000:]}")
    row.outcome.judge(row, node.card, job, control)
