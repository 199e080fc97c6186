"""One budget for many processes, whatever happens to any of them."""

import os
import random
import signal
import time

import pytest

from tests.guard import ways
from tests.guard.job import ROOM, share
from tests.guard.probe import MIB, OUT, STOP, SUCCESS, RefusedError


def test_processes_of_different_steps_share_the_jobs_budget(job, gpus):
    batch, step = job.start(step="batch"), job.start(step="0")
    free = ways.plain(batch, 512)
    assert step.fill() == 1024 - 2 * 128 - 512
    free()
    assert step.fill() == 512
    assert gpus.peak() == 1024 * MIB


def test_a_step_with_fewer_shards_is_also_held_to_its_own(job):
    job.shares = [share(memory_mib=4096, job=3, step=1)]
    first, second, other_step = job.start(step="0"), job.start(step="0"), job.start(step="1")
    first.allocate(256)
    assert (second.fill(), other_step.fill()) == (1024 - 2 * 128 - 256, ROOM)
    assert (
        "this step's budget there is 1 GiB (1 of 4 shards), and its processes hold 1 GiB"
        in second.messages[0]
    )
    whole = job.start(step="batch", shares=[share(memory_mib=4096, job=3)])
    assert whole.fill() == ROOM
    assert "this job's budget there is 3 GiB (3 of 4 shards)" in whole.messages[0]


def test_another_jobs_memory_does_not_count(job, tmp_path):
    (tmp_path / "other").touch()
    assert job.start(SHARDGUARD_LEDGER=tmp_path / "other").fill() == job.start().fill() == ROOM


def test_8_racing_processes_get_exactly_the_budget_in_each_of_1000_rounds(job, other_gpus):
    gpus = other_gpus(context_mib=0)
    racers = [job.start() for _ in range(8)]
    for _ in range(job.toolchain.rounds(1000)):
        for racer in racers:
            racer.send(racer.address("cuMemAlloc_v2"), OUT, 200 * MIB)
        answers = [(racer, *racer.receive()) for racer in racers]
        granted = [(racer, address) for racer, result, address in answers if result % 2**32 == SUCCESS]
        assert len(granted) == 5
        for racer, address in granted:
            racer.cuMemFree_v2(int.from_bytes(address, "little"))
    assert gpus.peak() == 1000 * MIB


def test_processes_that_fight_over_one_piece_without_pause_never_hold_two(job, other_gpus):
    job.shares, gpus = [share(memory_mib=32, total=16)], other_gpus(context_mib=0)
    fighters = [job.start() for _ in range(4)]
    for fighter in fighters:
        calls = fighter.address("cuMemAlloc_v2"), fighter.address("cuMemFree_v2")
        fighter.send(fighter.own("cycle"), *calls, 2 * MIB, job.toolchain.rounds(100_000))
    assert sum(fighter.receive()[0] for fighter in fighters) > 0
    assert gpus.peak() == 2 * MIB


def test_the_whole_budget_is_back_after_500_random_kills(job, other_gpus):
    """https://github.com/Project-HAMi/HAMi/issues/2500: a kill leaves the lock taken."""
    other_gpus(context_mib=16)
    chance, victims = random.Random(0), []
    observer = job.start()

    def kill_one():
        victim = victims.pop(chance.randrange(len(victims)))
        assert victim.process.poll() is None
        assert all(line.startswith("shardguard: refused") for line in job.forget(victim))

    for seed in range(job.toolchain.rounds(500)):
        victims.append(victim := job.process())
        victim.cuInit(0)
        # It joins the ledger and starts its context unwatched, so the kill may come at any point of that.
        victim.send(victim.own("churn"), 0, 2, -1, 100 * MIB, seed)
        time.sleep(chance.choice([0, 0, 0.0002, 0.001, 0.004]))
        while len(victims) > chance.randrange(3):
            kill_one()
    while victims:
        kill_one()
    observer.allocate(1024 - 16)


@pytest.mark.parametrize("asks", ["for memory", "what is free"])
def test_a_killed_process_leaves_its_memory_even_as_a_zombie(job, asks):
    holder, other = job.start(), job.start()
    holder.fill()
    holder.process.kill()
    os.waitid(os.P_PID, holder.process.pid, os.WEXITED | os.WNOWAIT)
    assert (other.fill() if asks == "for memory" else other.free_mib()) == ROOM


@pytest.mark.parametrize(
    ("call", "arguments", "charged"),
    [
        ("cuCtxCreate_v2", (OUT, 0, 0), 6),
        ("cuMemAlloc_v2", (OUT, 256 * MIB), 256),
        ("cuMemAllocAsync", (OUT, 256 * MIB, 0), 32),
        ("cuMemAllocManaged", (OUT, 256 * MIB, 1), 256),
        ("cuDevicePrimaryCtxReset_v2", (0,), 0),
    ],
)
def test_a_process_stopped_or_killed_inside_the_driver_holds_nobody_up(job, call, arguments, charged):
    """https://github.com/Project-HAMi/HAMi-core/pull/248: others wait for a process killed at its start."""
    stuck = job.start()
    stuck.interfere(call if "Managed" in call else "kernel", result=STOP)
    stuck.send(stuck.address(call), *arguments)
    stuck.wait_until_stopped()
    other = job.start()
    assert other.fill(2) == ROOM - 128 - charged
    stuck.kill()
    assert other.fill(2) == 128 + charged


def test_a_process_stopped_at_any_moment_holds_nobody_up(job):
    """https://github.com/Project-HAMi/HAMi-core/issues/86: an endless wait on the shared lock."""
    job.shares = [share(memory_mib=4096, job=2)]
    small = [share(memory_mib=4096, job=2, step=1)]
    busy, other, chance = job.start(shares=small), job.start(step="1", shares=small), random.Random(0)
    busy.send(busy.own("cycle"), busy.address("cuMemAlloc_v2"), busy.address("cuMemFree_v2"), 4096, -1)
    for _ in range(job.toolchain.rounds(300)):
        time.sleep(chance.random() / 2000)
        busy.process.send_signal(signal.SIGSTOP)
        busy.wait_until_stopped()
        ways.plain(other, ROOM)()
        assert other.free_mib() == ROOM
        busy.process.send_signal(signal.SIGCONT)


def test_64_processes_are_in_the_middle_of_starting_at_once(job, other_gpus):
    """https://github.com/Project-HAMi/HAMi/issues/1662: processes start one after another."""
    other_gpus(context_mib=8)
    starters = [job.process() for _ in range(job.toolchain.rounds(64))]
    for starter in starters:
        starter.cuInit(0)
        starter.interfere("kernel allocates", result=STOP)
        starter.send(starter.address("cuDevicePrimaryCtxRetain"), OUT, 0)
        starter.wait_until_stopped()
    for starter in reversed(starters):
        starter.process.send_signal(signal.SIGCONT)
        assert starter.receive()[0] % 2**32 == SUCCESS
    assert starters[0].start().free_mib() == 1024 - 8 * len(starters)


def test_a_thread_that_waits_in_the_driver_holds_no_other_thread_up(job):
    """https://github.com/Project-HAMi/HAMi/issues/2641: a hang when NCCL is loaded through ctypes."""
    process = job.start()
    process.interfere("kernel allocates", milliseconds=10**6)
    process.begin_allocation(128)
    process.wait_for_interference()
    assert process.fill() == ROOM - 128


def test_a_process_that_execs_leaves_its_memory(job):
    holder, other = job.start(), job.start()
    holder.fill()
    holder.send(holder.own("become_cat"))
    holder.wait_until(lambda: os.readlink(f"/proc/{holder.process.pid}/exe").endswith("/cat"))
    holder.say("running")
    assert holder.hear() == "running"
    assert other.fill() == ROOM


def test_a_process_that_closes_all_its_files_stays_counted(job):
    holder, other = job.start(), job.start()
    holder.allocate(512)
    for descriptor in range(3, 32):
        holder.run("close", descriptor)
    assert other.fill() == ROOM - 128 - 512


def test_a_child_that_ends_takes_nothing_of_its_parents_with_it(job):
    parent, other = job.start(), job.start()
    address = parent.allocate(512)
    parent.run("fork_and_wait")
    parent.call(parent.address("cuMemFree_v2"), address)
    parent.call(parent.address("cuMemCreate"), OUT, 2 * MIB, ways.located(), 0)
    assert other.free_mib() == ROOM - 128 - 512
    assert parent.run("_exit", 0) % 2**32 == 0  # the answer is the parent's: its child's status
    assert other.free_mib() == ROOM - 128 - 512
    parent.cuMemFree_v2(address)
    assert other.free_mib() == ROOM - 128


def test_a_child_does_not_keep_its_killed_parents_memory_charged(job):
    if job.toolchain.emulator:
        pytest.skip("qemu-user ignores MADV_DONTFORK")
    parent, other = job.start(), job.start()
    parent.fill()
    child = parent.run("fork_and_wait")
    parent.kill()
    assert parent.run("getpid") == child
    assert other.fill() == ROOM


def test_a_fork_handler_of_the_programs_may_wait_for_a_thread_that_frees(job):
    if job.toolchain.name == "thread":
        pytest.skip("ThreadSanitizer holds its own locks while the fork handlers run")
    process = job.process()
    process.run("register_at_fork")  # before the library's, so it runs after it
    process.run("free_at_fork", process.address("cuMemFree_v2"), process.start().allocate(512))
    assert process.run("fork_and_wait") != process.process.pid
    assert job.start().free_mib() == ROOM - 128
    process.run("_exit", 0)


def test_workers_forked_before_cuda_starts_each_count_for_themselves(job):
    process = job.process()
    process.address("cuMemAlloc_v2")
    for _ in range(3):
        process.run("fork_and_wait")
        assert process.start().fill() == ROOM
        with pytest.raises(RefusedError):
            job.start()
        assert process.run("_exit", 0) % 2**32 == 0
    assert len(process.messages) == 3
