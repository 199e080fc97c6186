"""A job that runs across an upgrade has processes with the released library and with this one."""

import subprocess

import pytest

from shardguard.state import ledger
from tests.guard.job import CHANNELS, Job, share
from tests.guard.probe import MIB, OUT
from tests.guard.toolchain import GUARD
from tests.helpers.simgpu import SimulatedGpus, build

RELEASES = {"0.1.0": "0966af0", "0.2.0": "5a425b9"}
BUDGET, HEADROOM, CONTEXT, MODULE = 4096, 512, 700, 200


def library_of(release):
    commit = RELEASES[release]
    archive = subprocess.run(["git", "-C", GUARD.parent, "archive", commit, "guard"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")

    def make(folder):
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        subprocess.run(["make", "-s", "-C", folder / "guard", f"OUT={folder}", "WERROR="], check=True)

    return build.cached("released-guard", commit, make) / "libshardguard.so"


@pytest.fixture
def job(tmp_path, toolchain):
    card = SimulatedGpus(tmp_path / "card", context_mib=CONTEXT, module_mib=MODULE)
    job = Job(tmp_path, toolchain, [share("0", card.uuids[0], 16384)], HEADROOM, card.env(), view=True)
    yield job
    job.end()


@pytest.mark.parametrize("first", ["released", "current"])
@pytest.mark.parametrize(("release", "context"), [("0.1.0", HEADROOM), ("0.2.0", CONTEXT)])
def test_both_share_one_budget_whichever_made_the_ledger(job, release, context, first):
    old, new = job.process(LD_PRELOAD=library_of(release)), job.process()
    for process in (old, new) if first == "released" else (new, old):
        process.start().allocate(500)
    new.cuModuleLoadData(OUT, "image")
    left = BUDGET - context - CONTEXT - MODULE - 1000
    assert (new.free_mib(), old.free_mib()) == (left, left)
    old.allocate(left - 100)
    assert (new.fill(2), old.fill(2)) == (100, 0)
    old.kill()
    assert new.free_mib() == BUDGET - CONTEXT - MODULE - 600


def test_both_keep_one_peak(job):
    job.start(LD_PRELOAD=library_of("0.2.0")).allocate(1000)
    job.start().allocate(500)
    (summary,) = ledger.summaries(job.ledger.read_bytes())
    assert (summary.peak, summary.process_peak) == ((2 * CONTEXT + 1500) * MIB, (CONTEXT + 1000) * MIB)


def test_a_process_in_a_released_ones_slot_does_not_inherit_its_note(job, tmp_path):
    """The note has a process id, which here lives on in another ledger."""
    moved = job.start(LD_PRELOAD=library_of("0.2.0"))
    job.ledger.rename(tmp_path / "kept")
    job.ledger.touch()
    moved.allocate(1000), moved.free_mib()
    (tmp_path / "kept").rename(job.ledger)
    job.start()
    assert job.start(LD_PRELOAD=library_of("0.2.0")).free_mib() == BUDGET - 2 * CONTEXT


def test_a_job_with_a_process_that_keeps_no_peak_has_none(job):
    job.start()
    assert ledger.Tally(job.ledger.read_bytes()).is_complete
    job.start(LD_PRELOAD=library_of("0.1.0")).allocate(1000)
    job.end()
    job.start()
    assert not ledger.Tally(job.ledger.read_bytes()).is_complete


@pytest.mark.parametrize("release", RELEASES)
def test_the_count_of_contexts_takes_nothing_from_a_released_ones_budget(job, tmp_path, release):
    card = SimulatedGpus(tmp_path / "other", context_mib=HEADROOM, channel_mib=9)
    job.driver_env, job.slices = card.env(), [2048]
    old, *new = job.start(LD_PRELOAD=library_of(release)), job.start(), job.start()
    assert old.fill(2) == BUDGET - 3 * HEADROOM - 2 * CHANNELS
    assert (card.slices()[old.process.pid], card.slices()[new[1].process.pid]) == ([2048], [1024])
