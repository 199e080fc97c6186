"""Lookups in NVIDIA's own libcuda.so.1, by hand and by NVIDIA's own runtime, with and without the library."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.guard.toolchain import FUNCTIONS, HOOKS, WAITS
from tests.robustness.guard_toolchains import packages

HOOKED = {hook.symbol for hook in HOOKS}
OF_32_BITS = {"cuDeviceTotalMem", "cuMemAlloc", "cuMemFree", "cuMemGetInfo"}
NEWEST = {"575": 12090, "595": 13020}


def exports(release):
    listing = subprocess.check_output(
        ["nm", "-DP", "--defined-only", packages.driver(release) / "libcuda.so.1"]
    )
    return {name: int(offset, 16) for name, offset in re.findall(r"^(cu\w+) T (\w+)", listing.decode(), re.M)}


def both_ways(job, release, subject, **question):
    """The answers with the library, and without it."""

    def answers(**changes):
        env = job.env(LD_LIBRARY_PATH=packages.driver(release), **changes)
        command = [sys.executable, "-I", Path(__file__).with_name("lookups.py"), subject]
        result = subprocess.run(command, env=env, input=text, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout)

    text = json.dumps({"offsets": exports(release), **question})
    return answers(), answers(LD_PRELOAD=None)


def starred(text):
    return re.sub(r"cu\w+", lambda symbol: symbol[0] + "*" * (symbol[0] in HOOKED), text)


@pytest.mark.parametrize("release", packages.DRIVERS)
def test_every_lookup_gives_the_drivers_status_and_the_same_symbol(job, release):
    """
    https://github.com/Project-HAMi/HAMi-core/issues/57: a lookup gives a function of the wrong ABI.
    https://github.com/Project-HAMi/HAMi/issues/1055: a wrong status crashes NCCL.
    """
    names = {re.sub(r"(_v\d)?(_pt[sd][sz])?$", "", symbol) for symbol in exports(release)}
    typedefs = (packages.toolkit("13") / "include/cudaTypedefs.h").read_text()
    versions = {int(version) for version in re.findall(r"PFN_cu\w+?_v(\d{4,5})", typedefs)}
    question = {"names": ["", "cuNothing", "cuMemAlloc_v2", *names], "versions": [0, 1999, 99000, *versions]}
    guarded, bare = both_ways(job, release, "driver", **question)
    assert len(bare) > 40_000
    assert {case: (guarded[case], bare[case]) for case in bare if guarded[case] != starred(bare[case])} == {}

    # The table of functions has each revision right, and none that counts is missing from it.
    for function in FUNCTIONS.values():
        if function.version <= NEWEST[release]:
            assert bare[f"{function.name} {function.version} {function.flags}"].split()[3] == function.symbol
    hooked_names = {hook.name for hook in HOOKS}
    found = {answer.split()[3] for case, answer in bare.items() if case.split(" ")[0] in hooked_names}
    assert found - HOOKED - {"None", "untouched"} == OF_32_BITS


@pytest.mark.parametrize("release", packages.DRIVERS)
def test_under_compute_share_the_waits_are_hooked_too_and_no_launch_is(job, release):
    job.slices = [2048, 4096]
    names = [*{wait.name for wait in WAITS}, "cuLaunchKernel", "cuGraphLaunch"]
    guarded, bare = both_ways(job, release, "driver", names=names, versions=[2000, 7000, NEWEST[release]])
    waits = {wait.symbol for wait in WAITS if wait.version <= NEWEST[release]}
    changed = {guarded[case].split()[3] for case in bare if guarded[case] != bare[case]}
    assert changed == {f"{symbol}*" for symbol in waits}
    found = {bare[case].split()[3] for case in bare if case.split(" ")[0] in names[:-2]}
    assert found - waits - {"None", "untouched"} == {"cuMemcpyDtoH"}  # of 32 bits


@pytest.mark.parametrize("linking", ["shared", "static"])
@pytest.mark.parametrize("major", packages.RUNTIMES)
def test_nvidias_runtime_ends_up_with_the_hooks_in_the_drivers_places(job, tmp_path, major, linking):
    folder = packages.toolkit(major) / "lib"
    runtime = folder / f"libcudart.so.{major}"
    if linking == "static":
        runtime = tmp_path / "libprogram.so"
        wrapper = "int cudaGetDeviceCount(int *); int start(int *n) { return cudaGetDeviceCount(n); }"
        link = ["cc", "-shared", "-fPIC", "-xc", "-", f"-L{folder}"]
        subprocess.run([*link, "-lcudart_static", "-o", runtime], input=wrapper, text=True, check=True)
    segments = subprocess.check_output(["readelf", "-lW", runtime], text=True)
    data = re.findall(r"LOAD +\w+ (\w+) \w+ \w+ (\w+) RW", segments)[0]
    entry = "start" if linking == "static" else "cudaGetDeviceCount"
    guarded, bare = both_ways(job, "595", runtime, entry=entry, data=[int(number, 16) for number in data])
    assert guarded == {"status": bare["status"], "held": list(map(starred, bare["held"]))}
    assert len(bare["held"]) > 300
    assert {"cuMemAllocManaged*", "cuMemFreeAsync_ptsz*", "cuDevicePrimaryCtxRetain*"} <= set(guarded["held"])


@pytest.mark.parametrize("major", packages.RUNTIMES)
def test_on_the_simulated_gpu_nvidias_runtime_is_told_once_what_can_run(job, major):
    runtime = packages.toolkit(major) / f"lib/libcudart.so.{major}"
    program = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).cudaFree(None))"
    result = subprocess.run(
        [sys.executable, "-Ic", program, runtime], env=job.env(), capture_output=True, text=True
    )
    (said,) = result.stderr.splitlines()
    assert result.stdout == "801\n" and "simulated" in said and "It runs take-gpu-memory" in said
