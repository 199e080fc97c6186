"""The simulator as the demo uses it: built without the tests' cache, with its two programs."""

import subprocess

import pytest

from shardguard.errors import SetupError
from shardguard.sandbox import simgpu
from tests.simgpu import MIB, SimulatedGpus


@pytest.fixture
def gpus(tmp_path):
    return SimulatedGpus(tmp_path, [1024, 2048], context_mib=100)


def run(gpus, *command):
    result = subprocess.run(command, env=gpus.env(), capture_output=True, text=True)
    return result.returncode, result.stdout.splitlines()


def test_it_builds_into_a_folder_of_the_callers_choice(tmp_path):
    gpus = simgpu.SimulatedGpus(tmp_path / "with space", [512], cc=["cc", "-pipe"])
    assert run(gpus, gpus.take_gpu_memory, "300") == (0, ["Simulated GPU: 512 MiB", "took 300 MiB"])


@pytest.mark.parametrize(("cc", "words"), [("no-such-cc", "needs a C compiler"), ("false", "cannot build")])
def test_a_missing_or_failing_compiler_is_named(tmp_path, cc, words):
    with pytest.raises(SetupError, match=words):
        simgpu.SimulatedGpus(tmp_path, cc=[cc])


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
