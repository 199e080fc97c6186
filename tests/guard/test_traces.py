"""What NVIDIA's own libraries asked of a real H200, replayed through the library to the simulator."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.guard import ways
from tests.guard.job import CHANNELS, Job, share
from tests.guard.probe import MIB, OUT, RefusedError
from tests.guard.toolchain import NATIVE, PROGRAMS
from tests.helpers.simgpu import SimulatedGpus

TRACES = Path(__file__).parents[1] / "helpers/cases/traces"
CARD, RESERVED, BUDGET = 143155, 615, 4096


@pytest.fixture
def card(tmp_path):
    return SimulatedGpus(tmp_path / "card", [CARD], context_mib=518, channel_mib=9, reserved_mib=RESERVED)


@pytest.fixture
def job(tmp_path, card):
    job = Job(tmp_path, NATIVE, [share("0", card.uuids[0], CARD, CARD, BUDGET)], 512, card.env(), view=True)
    yield job
    job.end()


def replay(job, name):
    """Each row, while the process waits after its step. Then what the process wrote to standard error."""
    command = [sys.executable, PROGRAMS / "replay.py", TRACES / name]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=job.env(), text=True, **pipes) as process:
        for row in map(json.loads, process.stdout):
            yield row
            if "step" in row:
                print(file=process.stdin, flush=True)
        yield {"errors": process.stderr.read().splitlines()}
    assert process.returncode == 0


@pytest.mark.parametrize(("name", "steps"), [("cuda.txt", 26), ("cuda-bytes.txt", 19)])
def test_the_count_is_nvmls_recorded_figure_after_every_step(job, name, steps):
    rows = [(row["step"], row["nvml"], job.held_mib()) for row in replay(job, name) if "step" in row]
    assert [counted for *_, counted in rows] == [nvml and nvml + CHANNELS for _, nvml, _ in rows], rows
    assert len(rows) == steps


def test_nvidia_smi_and_opencl_see_the_budget_and_opencl_is_held(job, card):
    """The replay itself fails unless the fourth gibibyte is refused, and all before it granted."""
    *sizes, last = replay(job, "nvml-opencl-bytes.txt")
    assert {row["index"] for row in sizes} == {8, 9, 0x16}
    assert {row["shown"] for row in sizes} == {BUDGET << 10} and min(row["real"] for row in sizes) > CARD << 9
    assert 3 << 30 < card.peak() <= BUDGET * MIB
    assert len(last["errors"]) == 1 and last["errors"][0].startswith("shardguard: refused 1 GiB on GPU 0")


def test_the_simulated_libcuda_asks_for_what_the_real_one_did(job):
    """Its requests are seen by a library that wraps ioctl in front of the driver layer's."""
    tracer = NATIVE.shared("libioctl_tracer.so", "ioctl_tracer.c")
    process = job.start(LD_PRELOAD=f"{tracer}:{NATIVE.library()}")
    ways.plain(process, 1024)()
    for address in [process.cuMemAlloc_v2(OUT, 700 << 10) for _ in range(200)]:
        process.cuMemFree_v2(address)
    ways.stream_ordered(process, 512)()
    ways.mapped_and_released(process, 256)()
    process.cuCtxSetLimit(ways.STACK_SIZE, 4096)
    with pytest.raises(RefusedError):
        process.cuCtxSetLimit(ways.STACK_SIZE, 32768)
    process.cuCtxSetLimit(ways.STACK_SIZE, 1024)

    steps = (TRACES / "cuda.txt").read_text().partition("#### stack 1K")[0]
    without_array = re.sub(r"(#### unmapped).*#### 3D array", r"\1", steps, flags=re.S)
    real = re.findall(r"^alloc.* (?:asked|refused) (\d+)", without_array, re.M)
    assert [line for line in job.forget(process) if line.isdigit()] == real
    assert len(real) > 130
