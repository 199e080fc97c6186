"""The ledger is the job's own file. Whatever becomes of it, no process crashes or hangs."""

import fcntl
import os
import random
import resource
import shutil
import struct
import subprocess
import time

import pytest

from shardguard.state import ledger
from tests.guard import ways
from tests.guard.job import ROOM

WARNING = "shardguard: cannot use the job's ledger"


def warnings(process):
    return [line for line in process.messages if line.startswith(WARNING)]


def next_second():
    """Each process then checks the ledger's file at its next call."""
    time.sleep(1.02 - time.time() % 1)


def assert_on_its_own(process, reason):
    assert process.fill() == ROOM
    assert process.start(1).fill(128) == 4096 - 128
    assert len(warnings(process)) == 1
    assert reason in warnings(process)[0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: shutil.rmtree(path.parent), "No such file"),
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (os.mkfifo, "not a plain file"),
    ],
    ids=["no folder", "no file", "a folder", "a pipe"],
)
def test_without_a_ledger_a_process_holds_itself_to_the_budget_and_warns_once(job, make, reason):
    """https://github.com/Project-HAMi/HAMi/issues/696: a process spins without the lock's folder."""
    job.ledger.unlink()
    make(job.ledger)
    assert_on_its_own(job.start(), reason)


@pytest.mark.parametrize(
    ("path", "reason"),
    [(None, "no path is set"), ("", "no path is set"), ("/" + "x" * 100_000, "name too long")],
    ids=["unset", "empty", "100 kB"],
)
def test_so_it_does_without_a_path(job, path, reason):
    assert_on_its_own(job.start(SHARDGUARD_LEDGER=path), reason)


def test_the_path_stays_text_in_the_warning(job, tmp_path):
    process = job.start(SHARDGUARD_LEDGER=tmp_path / "%n%s\nslurmd: forged\x1b[2J")
    assert len(process.messages) == 1
    assert "%n%s?slurmd: forged?[2J" in process.messages[0]


def test_a_link_is_not_followed(job, tmp_path):
    (tmp_path / "thesis").write_text("precious")
    job.ledger.unlink()
    job.ledger.symlink_to(tmp_path / "thesis")
    assert_on_its_own(job.start(), "link")
    assert (tmp_path / "thesis").read_text() == "precious"


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_not_touched_even_by_root(job):
    os.chown(job.ledger, 65534, 65534)
    assert_on_its_own(job.start(), "not a plain file of this user's")
    assert job.ledger.stat().st_size == 0


def test_a_limit_on_file_sizes_kills_nothing(job):
    if job.toolchain.name == "thread":
        pytest.skip("ThreadSanitizer maps a file of its own for constants, which the limit cuts short")
    limited = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))}
    assert_on_its_own(job.start(options=limited), "limit on file sizes")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can mount a filesystem")
def test_a_full_filesystem_kills_nothing(job):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128k", "none", job.ledger.parent], check=True)
    try:
        job.ledger.touch()
        os.truncate(job.ledger, 1 << 16)  # long enough, but with no pages behind it
        job.ledger.with_name("ballast").write_bytes(bytes(128 << 10))
        assert_on_its_own(job.start(), "No space left")
    finally:
        subprocess.run(["umount", "--lazy", job.ledger.parent], check=True)


def test_a_ledger_with_every_slot_locked_is_full(job):
    with job.ledger.open("r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        assert_on_its_own(job.start(), "it is full")


def overwrite(content):
    def damage(path):
        with path.open("r+b") as file:
            file.write(content)

    return damage


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, 5000),
    "rewritten": lambda path: path.write_text("rubbish\n"),
    "lengthened": lambda path: os.truncate(path, 1 << 30),
    "zeros": overwrite(bytes(1 << 16)),
    "ones": overwrite(b"\xff" * (1 << 16)),
    "noise": overwrite(random.Random(0).randbytes(1 << 16)),
    "no extent": overwrite(bytes(8)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_ledger_that_was_damaged_beforehand_serves(job, damage):
    DAMAGE[damage](job.ledger)
    first, second = job.start(), job.start()
    first.allocate(256)
    assert (second.fill(), warnings(first), warnings(second)) == (ROOM - 128 - 256, [], [])


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_ledger_damaged_in_use_is_mended_by_each_processs_next_call(job, damage):
    first, second = job.start(), job.start()
    first.allocate(256)
    free = ways.plain(first, 128)
    DAMAGE[damage](job.ledger)
    if damage == "emptied":
        next_second()  # or the next call may touch a page that is gone
    free()
    assert (second.fill(), warnings(first), warnings(second)) == (ROOM - 128 - 256, [], [])


def test_an_absurd_figure_in_a_dead_processs_slot_is_struck_out(job):
    dead, living = job.start(), job.start()
    dead.kill()
    with job.ledger.open("r+b") as file:
        file.seek(56)  # what the first slot holds
        file.write(b"\xff" * 8)
    assert living.fill() == ROOM


def test_when_the_ledger_is_removed_in_use_the_dead_strand_nothing(job):
    dead, living = job.start(), job.start()
    dead.fill()
    shutil.rmtree(job.ledger.parent)
    dead.kill()
    assert_on_its_own(living, "No such file")


def test_a_process_moves_to_the_ledger_that_has_replaced_its_own(job):
    """As when state_dir is removed under a job, and its next step makes the folder anew."""
    early = job.start()
    early.allocate(512)
    job.ledger.unlink()
    job.ledger.touch()
    late = job.start()
    next_second()
    early.allocate(64)
    assert (late.fill(), warnings(early)) == (ROOM - 128 - 576, [])


def test_a_ledger_cut_short_in_use_is_mended_before_a_refusal(job):
    process = job.start()
    os.truncate(job.ledger, 5000)
    assert (process.fill(), job.ledger.stat().st_size > 5000) == (ROOM, True)


def test_a_process_on_its_own_joins_once_the_ledger_is_there(job):
    job.ledger.unlink()
    early = job.start()
    job.ledger.touch()
    next_second()
    early.allocate(256)
    assert job.start().fill() == ROOM - 128 - 256


def test_a_process_out_of_file_descriptors_keeps_its_place(job):
    first, second = job.start(), job.start()
    first.allocate(256)
    _, most = resource.prlimit(second.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(second.process.pid, resource.RLIMIT_NOFILE, (3, most))
    assert (second.fill(), warnings(second)) == (ROOM - 128 - 256, [])


def test_a_process_that_was_refused_on_its_own_leaves_anothers_refusal_in_the_tally(job):
    job.ledger.unlink()
    early = job.start()
    assert early.fill(2048) == 0
    job.ledger.touch()
    assert job.start().fill(2048) == 0
    next_second()
    early.allocate(64)
    assert ledger.Tally(job.ledger.read_bytes()).stuck == 1
