"""A job that runs across an upgrade has processes with the released library and with this one."""

import subprocess

import pytest

from shardguard import ledger
from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT
from tests.guard.toolchain import GUARD
from tests.simgpu import SimulatedGpus, build

RELEASED = "0966af0"
BUDGET, HEADROOM, CONTEXT, MODULE = 4096, 512, 700, 200


@pytest.fixture(scope="module")
def released():
    archive = subprocess.run(["git", "-C", GUARD.parent, "archive", RELEASED, "guard"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASED}")

    def make(folder):
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run(["make", "-s", "-C", folder / "guard", f"OUT={folder}", "WERROR="], check=True)

    return build.cached("released-guard", RELEASED, make) / "libshardguard.so"


@pytest.fixture
def job(tmp_path, toolchain):
    card = SimulatedGpus(tmp_path / "card", context_mib=CONTEXT, module_mib=MODULE)
    job = Job(tmp_path, toolchain, [share("0", card.uuids[0], 16384)], HEADROOM, card.env(), view=True)
    yield job
    job.end()


@pytest.mark.parametrize("first", ["released", "current"])
def test_both_share_one_ledger_whichever_made_it(job, released, first):
    old, new = job.process(LD_PRELOAD=released), job.process()
    for process in (old, new) if first == "released" else (new, old):
        process.start().allocate(500)
    new.cuModuleLoadData(OUT, "image")
    left = BUDGET - HEADROOM - CONTEXT - MODULE - 1000
    assert (new.free_mib(), old.free_mib()) == (left, left)
    assert old.cuDeviceTotalMem_v2(OUT, 0) == 16384 * MIB, "it skips view=1"
    old.allocate(left)
    assert new.fill(2) == 0
    old.kill()
    assert new.free_mib() == BUDGET - CONTEXT - MODULE - 500


def test_a_released_process_in_a_dead_ones_slot_does_not_inherit_its_note(job, released, tmp_path):
    """The note has a process id, which here lives on in another ledger."""
    moved = job.start()
    job.ledger.rename(tmp_path / "kept")
    job.ledger.touch()
    moved.free_mib()
    (tmp_path / "kept").rename(job.ledger)
    job.start(LD_PRELOAD=released)
    assert job.start().free_mib() == BUDGET - HEADROOM - CONTEXT


def test_a_job_with_a_released_process_has_no_known_peak(job, released):
    job.start()
    assert ledger.summaries(job.ledger.read_bytes())
    job.start(LD_PRELOAD=released).allocate(1000)
    job.end()
    job.start()
    assert ledger.summaries(job.ledger.read_bytes()) == []
