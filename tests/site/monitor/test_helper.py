"""Calls that hang, crash or exit, in a helper process."""

import ctypes
import os
import subprocess
import sys
import time

import pytest

from shardguard.errors import SlurmError
from shardguard.gpus.helper import Helper, NoAnswer
from shardguard.sandbox.supervisor import descendants
from tests.helpers.clusters import wait_for


def exit_as_libslurm_does():
    os.write(2, b"error: first\nfatal: Unable to process configuration file\n")
    os._exit(1)


@pytest.mark.parametrize(
    ("function", "says"),
    [
        (lambda: time.sleep(60), "it did not answer within 1 s"),
        (lambda: os.kill(os.getpid(), 9), "it gave no answer: its process died"),
        (exit_as_libslurm_does, "it gave no answer: fatal: Unable to process configuration file"),
        (lambda: ctypes.CDLL(None).no_such_function, "it gave no answer: AttributeError"),
    ],
)
def test_every_failure_is_one_error_and_leaves_nothing_behind(function, says):
    helper = Helper("it", 1 if "within 1 s" in says else 20)
    before = os.listdir("/proc/self/fd"), descendants(os.getpid())
    with pytest.raises(NoAnswer, match=says):
        helper.call(function)
    assert os.listdir("/proc/self/fd") == before[0] and set(descendants(os.getpid())) <= set(before[1])


def test_a_large_answer_and_a_refusal_come_back_as_they_are():
    def refuse():
        raise SlurmError("no")

    helper = Helper("it", 20)
    assert helper.call(lambda: b"x" * 5_000_000) == b"x" * 5_000_000
    with pytest.raises(SlurmError, match=r"^no$"):
        helper.call(refuse)


def test_cancelling_a_call_that_has_ended_signals_nothing(mocker):
    helper = Helper("it", 20)
    assert helper.call(lambda: 1) == 1
    wait_for(helper.has_ended)
    kill = mocker.patch("os.kill")  # the real one could end this test's own process group
    helper.cancel()
    kill.assert_not_called()


def test_a_signal_that_comes_during_the_fork_still_ends_the_caller():
    program = """if True:
        import os, signal, sys
        from shardguard.gpus.helper import Helper
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
        Helper("it", 20).call(int)
    """
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7


def test_watch_has_no_fork_hook_of_logging_since_its_other_threads_take_signals_too():
    program = "import sys, shardguard.commands.watch; sys.exit('logging' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_no_second_helper_starts_while_one_cannot_be_killed(mocker):
    helper = Helper("NVML", 0.5)
    kill = mocker.patch("os.kill")  # as for a process that is stuck in the driver
    with pytest.raises(NoAnswer, match="did not answer"):
        helper.call(lambda: time.sleep(60))
    stuck = kill.call_args.args[0]
    with pytest.raises(NoAnswer, match=f"NVML still hangs, in process {stuck}"):
        helper.call(lambda: 1)
    mocker.stopall()
    os.kill(stuck, 9)
    os.waitid(os.P_PID, stuck, os.WEXITED | os.WNOWAIT)
    assert helper.call(lambda: 1) == 1
