"""Checks on a real NVIDIA GPU, with the frameworks of the Python that runs them, and without Slurm."""

import contextlib
import shutil
import subprocess
from typing import NamedTuple

import pytest

from shardguard.gpus.card import DriverError
from shardguard.gpus.reader import CardReader


class RealGpu(NamedTuple):
    uuid: str
    memory_mib: int
    name: str


@pytest.fixture(scope="session")
def all_cards():
    with contextlib.suppress(DriverError):
        return CardReader(120).read().cards
    return []


@pytest.fixture(scope="session", autouse=True)
def idle_node(all_cards):
    """The checks fill cards without asking the site's Slurm, which would crash the jobs on them."""
    if pids := sorted({pid for card in all_cards for pid in card.processes or ()}):
        pytest.exit(f"these checks fill the GPUs, which the processes {pids} use; drain the node first", 1)


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.OK and not (
        reporter.stats.get("passed") or session.config.option.collectonly
    ):
        reporter.write_line("\nNo check ran, so nothing is known of this machine's GPUs.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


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
