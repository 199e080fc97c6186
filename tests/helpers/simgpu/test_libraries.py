"""The simulated libraries take the memory that NVIDIA's took on an H200."""

import subprocess
import sys

import pytest

from tests.helpers.simgpu import MIB, SimulatedGpus, stand_ins

HANDLES = {
    "libcublas.so.13": "cublasCreate_v2",
    "libcudnn.so.9": "cudnnCreate",
    "libcusolver.so.12": "cusolverDnCreate",
    "libcufft.so.12": "cufftCreate",
}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated") / "libraries"
    stand_ins.build_for([], folder, HANDLES)
    return folder


def make_handles(gpus, libraries, count):
    """Two each, of the first so many libraries. Gives the statuses."""
    program = "from ctypes import *\n"
    for name, create in list(HANDLES.items())[:count] * 2:
        program += f"print(CDLL('{libraries / name}').{create}(byref(c_void_p())))\n"
    return list(map(int, subprocess.check_output([sys.executable, "-c", program], env=gpus.env()).split()))


@pytest.mark.parametrize(("count", "mib"), [(1, 620), (2, 718), (4, 822)])
def test_a_librarys_first_handle_takes_its_memory(libraries, tmp_path, count, mib):
    gpus = SimulatedGpus(tmp_path / "gpus", [16384], context_mib=518)
    assert not any(make_handles(gpus, libraries, count))
    assert gpus.peak() == mib * MIB


def test_cublas_reports_a_failed_allocation_on_a_full_card(libraries, tmp_path):
    assert make_handles(SimulatedGpus(tmp_path / "gpus", [600], context_mib=518), libraries, 1) == [3, 3]
