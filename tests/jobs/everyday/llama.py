"""conda-forge's CUDA build of llama.cpp, with the simulated runtime in place of NVIDIA's libraries."""

import hashlib
import os
import shutil
import subprocess

from tests.helpers.prepared import prepared
from tests.helpers.simgpu import stand_ins

VERSION = "7880"


def _install(prefix):
    assert shutil.which("micromamba"), "llama.cpp's rows need micromamba"
    packages = [f"llama.cpp={VERSION}=cuda129*", "libgcc", "libgomp", "libstdcxx", "openssl"]
    create = ["micromamba", "create", "-qy", "--no-deps", "-p", prefix, "-c", "conda-forge", *packages]
    subprocess.run(create, env={**os.environ, "CONDA_OVERRIDE_CUDA": "12.9"}, check=True)


def folders():
    """The folder of its programs, and that of the libraries for LD_LIBRARY_PATH."""
    prefix = prepared(f"llama.cpp-{VERSION}", _install)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in stand_ins.INPUTS)).hexdigest()[:16]
    name = f"llama.cpp-{VERSION}-runtime-{digest}"
    return prefix / "bin", prepared(name, lambda folder: stand_ins.build_for([prefix / "lib"], folder))
