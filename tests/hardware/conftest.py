"""Checks on a real NVIDIA GPU, with the frameworks of the Python that runs them, and without Slurm."""

import shutil
import subprocess
from typing import NamedTuple

import pytest


class RealGpu(NamedTuple):
    uuid: str
    memory_mib: int
    name: str


@pytest.fixture(scope="session")
def real_gpu():
    """The first GPU that nvidia-smi lists."""
    if not shutil.which("nvidia-smi"):
        pytest.skip("no NVIDIA GPU here: nvidia-smi is not installed")
    query = ["nvidia-smi", "--query-gpu=uuid,memory.total,name", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=60)
    if listing.returncode or not listing.stdout.strip():
        pytest.skip(f"no NVIDIA GPU here: nvidia-smi says {(listing.stdout + listing.stderr).strip()!r}")
    uuid, memory, name = listing.stdout.splitlines()[0].split(", ", 2)
    if not memory.isdigit() or int(memory) < 12000:
        pytest.skip(f"these checks need 12 GB of GPU memory, and the {name} reports {memory} MiB")
    return RealGpu(uuid, int(memory), name)
