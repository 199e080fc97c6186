"""The ledger's peaks, beside the simulated card's own record, and the refusal's advice."""

import pytest

from shardguard import ledger
from shardguard.requests import remedy
from tests.guard.job import Job, share
from tests.guard.probe import MIB, OUT
from tests.simgpu import SimulatedGpus

CONTEXT, MODULE = 300, 200


@pytest.fixture
def card(tmp_path):
    return SimulatedGpus(tmp_path / "card", context_mib=CONTEXT, module_mib=MODULE)


@pytest.fixture
def job(tmp_path, toolchain, card):
    job = Job(tmp_path, toolchain, [share("0", card.uuids[0], 16384)], 512, card.env(), view=True)
    yield job
    job.end()


def peaks(job):
    """The job's MiB, its largest process's, the most processes, and the flags."""
    (summary,) = ledger.summaries(job.ledger.read_bytes())
    return summary.peak // MIB, summary.process_peak // MIB, summary.gpu.procs, summary.flags


def test_the_peak_is_the_most_that_the_processes_held_at_one_time(job, card):
    first, second = job.start(), job.start()
    first.cuMemFree_v2(first.allocate(1000))
    second.allocate(700)
    first.allocate(400)
    assert peaks(job) == (card.peak() // MIB, CONTEXT + 1000, 2, 0)
    assert card.peak() == (2 * CONTEXT + 1100) * MIB


def test_it_counts_no_killed_process_and_no_guess_for_a_context(job):
    killed = job.start()
    assert peaks(job)[0] == CONTEXT
    living = job.start()
    killed.allocate(1000)
    killed.kill()
    living.allocate(1200)
    assert peaks(job)[:2] == (2 * CONTEXT + 1000, CONTEXT + 1200)


def test_it_counts_no_request_that_the_driver_or_the_budget_refused(job):
    process = job.start()
    process.interfere("cuMemAlloc_v2", result=2)
    assert process.fill(1000) == 0
    assert peaks(job) == (CONTEXT, CONTEXT, 1, 0), "a full card is not the job's doing"
    process.stop_interfering()
    assert process.fill(5000) == 0
    assert peaks(job) == (CONTEXT, CONTEXT, 1, ledger.RAN_OUT)


def test_loaded_code_counts_from_the_survey_that_the_hook_asks_for(job):
    process = job.start()
    process.cuModuleLoadData(OUT, "image")
    process.run("shardguard_survey")
    assert peaks(job)[0] == CONTEXT + MODULE


@pytest.mark.parametrize("gres", ["", "shard", "shard:a100"])
def test_the_refusal_advises_in_the_hooks_words(job, gres):
    plan = job.env()["SHARDGUARD_PLAN"] + f" gres={gres}"
    for mib, shards in ((4096, 2), (8192 - CONTEXT, 2), (8194 - CONTEXT, 3), (12288, 4), (16384, None)):
        process = job.start(SHARDGUARD_PLAN=plan)
        assert process.fill(mib) == 0
        (line,) = job.forget(process)
        assert line.endswith("; " + remedy(shards, 4, gres))
