"""What the ledger tells a job's account beside the peaks: unfinished and unguarded programs, and refusals."""

import subprocess
import sys

import pytest

from shardguard.state import ledger
from tests.guard.probe import MIB, OUT


def tally(job):
    return ledger.Tally(job.ledger.read_bytes())


def leave(process):
    process.send(process.dlsym(0, "exit"), 0)
    assert process.process.wait() == 0


@pytest.mark.parametrize("slices", [(), (2048, 4096)], ids=["compute=off", "compute=share"])
def test_a_gpu_program_is_unfinished_until_it_exits(job, other_gpus, slices):
    job.slices = slices
    other_gpus(channel_mib=9)
    leaver, killed = job.start().start(1), job.start()
    leaver.run("fork_and_wait")
    assert leaver.run("exit", 0) % 2**32 == 0  # the child's, which holds nothing
    assert tally(job).unfinished == 3
    leave(leaver)
    killed.kill()
    assert tally(job).unfinished == 1


WORKER = """
import ctypes, multiprocessing, os, signal
cuda = ctypes.CDLL("libcuda.so.1")

def work():
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
    {}

multiprocessing.get_context("fork").Process(target=work).start()
"""


@pytest.mark.parametrize(
    ("then", "unfinished"),
    [
        ("pass", 0),
        ("raise ValueError", 1),
        ("signal.raise_signal(9)", 1),
        # A child without fork handlers, as after vfork, that ends by _exit(0).
        ("libc = ctypes.PyDLL(None); os.wait() if libc._Fork() else os._exit(0); signal.raise_signal(9)", 1),
    ],
)
def test_a_forked_worker_of_multiprocessing_is_finished_once_it_returns(job, then, unfinished):
    program = [sys.executable, "-c", WORKER.format(then)]
    errors = subprocess.run(program, env=job.env(), capture_output=True, text=True, check=True).stderr
    assert (tally(job).unfinished, bool(errors)) == (unfinished, "Error" in then)
    assert ledger.summaries(job.ledger.read_bytes())[0].peak


def test_a_killed_program_that_only_watched_the_gpu_is_not_unfinished(job):
    """As a script's `nvidia-smi -l 1 &` is at the end of the job."""
    job.view = True
    watcher = job.process()
    nvml, card = watcher.dlopen("libnvidia-ml.so.1"), bytes(8)
    watcher.call(watcher.dlsym(nvml, "nvmlInit_v2"))
    card = watcher.call(watcher.dlsym(nvml, "nvmlDeviceGetHandleByIndex_v2"), 0, card)[1]
    sizes = watcher.call(
        watcher.dlsym(nvml, "nvmlDeviceGetMemoryInfo"), int.from_bytes(card, "little"), bytes(24)
    )
    assert int.from_bytes(sizes[1][:8], "little") == 1024 * MIB
    watcher.kill()
    assert tally(job).unfinished == 0


@pytest.mark.parametrize("way", ["cuMemAlloc_v2", "cuMemAllocManaged"])
def test_a_refused_process_is_stuck_until_it_gets_memory(job, way):
    process = job.start()
    allocate = getattr(process, way)
    assert process.fill(2048, lambda mib: allocate(OUT, mib * MIB, 1)) == 0
    assert (tally(job).stuck, tally(job).need) == (1, (128 + 2048) * MIB)
    allocate(OUT, 64 * MIB, 1)
    assert tally(job).stuck == 0


def test_a_refusal_names_a_larger_process_only_of_those_whose_memory_it_sums(job):
    part = [job.shares[1].changed(step=1)]
    large = job.start(1, step="1", shares=part)
    large.allocate(1500)
    same_step, other_step = job.start(1, step="1", shares=part), job.start(1, step="2", shares=part)
    named = f"(1.5 GiB in process {large.process.pid}, "
    assert same_step.fill(3000) == other_step.fill(3000) == 0
    assert named in same_step.messages[0]
    assert "step's budget" in other_step.messages[0] and "in process" not in other_step.messages[0]
    whole_job = job.start(1, step="3")
    assert whole_job.fill(3000) == 0 and named in whole_job.messages[0]


def test_a_program_without_the_library_marks_the_ledger_and_no_other_file(job, tmp_path):
    def mode_after(path, command="SHARDGUARD_PLAN= /bin/true"):
        subprocess.run(["/bin/sh", "-c", command], env=job.env(SHARDGUARD_LEDGER=path), check=True)
        return path.stat().st_mode & 0o777

    shared, link = tmp_path / "shared", tmp_path / "link"
    shared.touch(), shared.chmod(0o666), link.symlink_to(job.ledger)
    assert (mode_after(shared), mode_after(link), mode_after(job.ledger, "/bin/true")) == (
        0o666,
        0o600,
        0o600,
    )
    assert mode_after(job.ledger) == 0o600 | ledger.UNGUARDED
