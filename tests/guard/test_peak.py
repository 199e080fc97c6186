"""The ledger's peaks, beside the simulated card's own record, and the refusal's advice."""

import pytest

from shardguard.plan import Plan
from shardguard.sizing.requests import remedy
from shardguard.state import ledger
from tests.guard import ways
from tests.guard.job import Job, share
from tests.guard.kernel import Client
from tests.guard.probe import MIB, OUT
from tests.helpers.simgpu import SimulatedGpus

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


def shared_peak(job):
    return ledger.Tally(job.ledger.read_bytes()).shared_peak // MIB - CONTEXT


def test_the_shared_peak_is_of_a_process_that_had_company_whichever_came_first(job):
    first = job.start()
    first.cuMemFree_v2(first.allocate(3000))
    first.allocate(500)
    assert shared_peak(job) == -CONTEXT
    second = job.start()
    assert shared_peak(job) == 500
    first.allocate(200)
    assert shared_peak(job) == 700
    second.kill()
    first.allocate(2000)
    assert shared_peak(job) == 700


def test_it_counts_no_killed_process(job):
    killed = job.start()
    assert peaks(job)[0] == CONTEXT
    living = job.start()
    killed.allocate(1000)
    killed.kill()
    living.allocate(1200)
    assert peaks(job)[:2] == (2 * CONTEXT + 1000, CONTEXT + 1200)


def test_it_counts_no_request_that_the_driver_or_the_budget_refused(job, card):
    process = job.start()
    with card.pretend(1, 16000):
        assert process.fill(1000) == 0
    assert peaks(job) == (CONTEXT, CONTEXT, 1, ledger.CROWDED_OUT), "a full card is not the job's doing"
    assert process.fill(5000) == 0
    assert peaks(job) == (CONTEXT, CONTEXT, 1, ledger.CROWDED_OUT | ledger.RAN_OUT)


def test_a_full_card_is_told_once_and_does_not_hide_a_later_refusal_by_the_budget(job, card):
    process = job.start()
    with card.pretend(1, 16000):
        assert (process.fill(1000), process.fill(900)) == (0, 0)
    assert ledger.Tally(job.ledger.read_bytes()).need == 0
    assert process.fill(5000) == 0
    full, refused = job.forget(process)
    assert "GPU 0 is full and refused 1000 MiB, although that is within this job's budget" in full
    assert refused.startswith("shardguard: refused 4.8 GiB")


def test_loaded_code_counts(job):
    job.start().cuModuleLoadData(OUT, "image")
    assert peaks(job)[0] == CONTEXT + MODULE


def test_a_refusal_after_which_the_driver_got_the_memory_is_neither_told_nor_counted(job):
    process = job.start()
    ways.keep_everything(process, process.cuDeviceGetDefaultMemPool(OUT, 0))
    ways.stream_ordered(process, 3072)()
    process.allocate(3072)
    process.send(process.dlsym(0, "exit"), 0)
    assert (process.process.wait(), process.messages, peaks(job)[3]) == (0, [], 0)


def test_one_that_is_not_asked_again_is_told_and_counted_at_the_exit(job):
    client = Client(job.process())
    assert client.allocate(5000) is None and client.allocate(100)
    client.probe.send(client.probe.dlsym(0, "exit"), 0)
    assert (client.probe.process.wait(), peaks(job)[3]) == (0, ledger.RAN_OUT)
    assert client.probe.messages[0].startswith("shardguard: refused 4.8 GiB")


@pytest.mark.parametrize("gres", ["", "shard", "shard:a100"])
def test_the_refusal_advises_in_the_hooks_words(job, gres):
    plan = job.env()["SHARDGUARD_PLAN"] + f" gres={gres}"
    decoded, three = Plan.decode(plan), f"--gres={gres}:3" if gres else "3 shards"
    two = three.replace("3", "2")
    edges = ((4096, two), (8192 - CONTEXT, two), (8194 - CONTEXT, three))
    for mib, words in (*edges, (12288, "only a whole GPU"), (16384, "too small")):
        process = job.start(SHARDGUARD_PLAN=plan)
        assert process.fill(mib) == 0
        (line,) = job.forget(process)
        advice = remedy((mib + CONTEXT) * MIB, decoded.gpus[0], decoded, 0)
        assert line.endswith(f"; {advice}") and words in advice
