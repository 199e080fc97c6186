"""The simulator as the demo uses it: built without the tests' cache, with its two programs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import simulator
from simulator.build import SOURCES, BuildError
from tests.helpers.simgpu import MIB, SimulatedGpus


@pytest.fixture
def gpus(tmp_path):
    return SimulatedGpus(tmp_path, [1024, 2048], context_mib=100)


def run(gpus, *command):
    result = subprocess.run(command, env=gpus.env(), capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines()


def test_it_builds_into_a_folder_of_the_callers_choice(tmp_path):
    gpus = simulator.SimulatedGpus(tmp_path / "with space", [512], cc=["cc", "-pipe"])
    assert run(gpus, gpus.take_gpu_memory, "300") == (0, ["Simulated GPU: 512 MiB", "took 300 MiB"])


@pytest.mark.parametrize(("cc", "words"), [("no-such-cc", "needs a C compiler"), ("false", "cannot build")])
def test_a_missing_or_failing_compiler_is_named(tmp_path, cc, words):
    with pytest.raises(BuildError, match=words):
        simulator.SimulatedGpus(tmp_path, cc=[cc])


@pytest.mark.parametrize(
    ("arguments", "status", "last"),
    [
        ([], 1, ["out of memory after 896 MiB"]),
        (["--block", "300", "2000"], 1, ["out of memory after 900 MiB"]),
        (["924"], 0, ["took 924 MiB"]),
        (["1G"], 2, []),
        (["--block=0"], 2, []),
        (["1", "2"], 2, []),
    ],
)
def test_the_client_takes_memory_until_it_has_enough_or_is_refused(gpus, arguments, status, last):
    returncode, lines = run(gpus, gpus.take_gpu_memory, *arguments)
    assert (returncode, lines[-1:]) == (status, last)


def test_nvidia_smi_shows_what_the_client_holds_until_its_input_ends(gpus):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([gpus.take_gpu_memory, "--hold", "200"], env=gpus.env(), **pipes) as client:
        client.stdout.readline(), client.stdout.readline()
        table = [" ".join(line.split()) for line in run(gpus, gpus.nvidia_smi)[1]]
        assert "Simulated NVIDIA-SMI" in table[1]
        assert {"| 0 Simulated GPU 300MiB / 1024MiB |", f"| 0 {client.pid} 300MiB |"} <= set(table)
    assert (client.returncode, gpus.used(), gpus.peak()) == (0, 0, 300 * MIB)


@pytest.mark.parametrize(
    ("arguments", "status", "lines"),
    [
        ("--query-gpu=index,memory.total --format=csv -i 1", 0, ["index, memory.total [MiB]", "1, 2048 MiB"]),
        ("--query-gpu=memory.free,memory.used --format=csv,noheader,nounits", 0, ["1024, 0", "2048, 0"]),
        ("-L --id=0", 0, ["GPU 0: Simulated GPU (UUID: {0})"]),
        ("--query-gpu=fan.speed --format=csv", 2, []),
        ("--query-gpu=name", 2, []),
        ("topo -m", 2, []),
        ("-i 7", 6, []),
    ],
)
def test_nvidia_smi_answers_queries(gpus, arguments, status, lines):
    expected = [line.format(*gpus.uuids) for line in lines]
    assert run(gpus, gpus.nvidia_smi, *arguments.split()) == (status, expected)


@pytest.fixture
def home():
    """Not under /tmp, where every user may write."""
    folder = Path(tempfile.mkdtemp(dir=Path.home()))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("is_own", [True, pytest.param(False, marks=pytest.mark.root)])
def test_a_part_is_compiled_once_unless_the_cache_is_another_users(home, tmp_path, is_own):
    def provide(folder, **variables):
        env = {**os.environ, "XDG_CACHE_HOME": str(home), **variables}
        command = [sys.executable, "-m", "simulator", tmp_path / folder]
        return subprocess.run(command, cwd=SOURCES.parent, env=env, capture_output=True, text=True)

    assert provide("first").returncode == 0
    if not is_own:
        shutil.chown(home, "nobody")
    second = provide("second", PATH="/nonexistent")
    assert (tmp_path / "second/sandbox_loopback.so").exists() == is_own
    assert ("needs a C compiler" in second.stderr) != is_own
