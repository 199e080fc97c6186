"""A pytest plugin that runs the table's checks side by side, each in a fork of its own, and ends on time."""

import collections
import contextlib
import ctypes
import json
import os
import signal
import time
import traceback
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol

from shardguard.errors import ShardguardError
from shardguard.installation import Installation
from shardguard.sandbox import supervisor
from shardguard.sandbox.cluster import find_programs
from tests.hardware import machine
from tests.hardware.report import FAILED, NOT_RUN, PASSED, UNCLEAR, Result
from tests.hardware.table import ALONE, TABLE, group_of
from tests.helpers.clusters import TestCluster, make_install

PR_SET_PDEATHSIG = 1
GRACE = 10  # seconds for a check to clean up after its time limit
ENDING = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stop(BaseException):
    """The time is over, or the user has interrupted."""


class ControlFailed(Exception):
    """A check raises it where the same work fails without shardguard."""


class Check(NamedTuple):
    item: pytest.Item
    shards: int
    is_control: bool = False

    @property
    def name(self):
        return self.item.name.removeprefix("test_")

    @property
    def group(self):
        return group_of(self.item.nodeid)


def _stop(number, _):
    for each in ENDING:  # nothing interrupts the clean-up
        signal.signal(each, signal.SIG_IGN)
    raise Stop("the time is over" if number == signal.SIGALRM else "interrupted")


def _time_out(*_):
    supervisor.kill(supervisor.descendants(os.getpid()))  # so that no clean-up waits for them
    raise TimeoutError("it ran past its time limit")


def _result(reports):
    figures = tuple(text for _, text in reports[-1].user_properties)
    for report in reports:
        if report.failed:
            print(report.longreprtext)
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = (crash.message if crash else report.longreprtext).partition("\n")[0]
            kind, _, rest = reason.partition(": ")
            if kind.endswith(ControlFailed.__name__):
                return Result(UNCLEAR, f"its control, which opts out, fails: {rest}", figures)
            return Result(FAILED, reason.removeprefix("AssertionError: "), figures)
        if report.skipped:
            return Result(NOT_RUN, report.longrepr[2].removeprefix("Skipped: "))
    return Result(PASSED, "", figures)


class Runner:
    """The fixtures of conftest.py give out its attributes, which a fork inherits."""

    def __init__(self, report, scratch, seconds):
        self._report, self._scratch, self._seconds = report, scratch, seconds
        self._running = {}  # by process id: the check, and when it is killed
        self.cards, self.gpu, self.installation, self.cluster = [], None, None, None
        self.why_no_gpu = self.why_no_slurm = ""
        self.is_control = self.has_passed = False

    def _prepare(self, cleanup):
        self.cards = machine.idle_cards()
        self.gpu, self.why_no_gpu = machine.first_gpu(self.cards)
        self._report.title = machine.describe(self.gpu)
        self._report.say(self._report.title)
        try:
            find_programs()
        except ShardguardError as error:
            self.why_no_slurm = str(error)
            return
        try:
            self._start_slurm(cleanup)
        except (AssertionError, ShardguardError) as error:  # the checks without Slurm are still worth running
            self.installation, self.why_no_slurm = None, "shardguard or the sandbox did not start"
            self._report.fault(f"{self.why_no_slurm}: {error}")

    def _start_slurm(self, cleanup):
        built = make_install(f"PREFIX={self._scratch}/prefix", "STRICT=")
        assert not built.returncode, built.stdout + built.stderr
        self.installation = Installation(self._scratch / "prefix")
        if self.gpu:
            options = {"layouts": [self.gpu.layout(self.gpu.shards)], "slurm_conf": machine.SLURM_CONF}
            self.cluster = cleanup.enter_context(TestCluster(self.installation, **options))
            machine.wait_for_inventory(self.cluster)

    def _run_here(self, check):
        os.setsid()  # Ctrl-C is for the parent
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        supervisor.adopt_orphans()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(self._scratch / f"{os.getpid()}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        for number in ENDING:
            signal.signal(number, _time_out if number == signal.SIGALRM else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)
        signal.alarm(check.group.seconds)
        self.is_control = check.is_control
        result = _result(runtestprotocol(check.item, log=False))
        (self._scratch / f"{os.getpid()}.json").write_text(json.dumps(result))
        supervisor.end_descendants(5)

    def _start(self, check):
        signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
        if not (pid := os.fork()):
            try:
                self._run_here(check)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        self._running[pid] = check, time.monotonic() + check.group.seconds + GRACE
        signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING)

    def _output(self, pid):
        return "".join(path.read_text(errors="replace") for path in self._scratch.glob(f"{pid}.log"))

    def _take_result(self, pid, queue):
        check, _ = self._running.pop(pid)
        path = self._scratch / f"{pid}.json"
        result = (
            Result(*json.loads(path.read_text())) if path.exists() else Result(FAILED, "it hung or crashed")
        )
        if check.is_control:
            first = self._report.result_of(check.name)
            if result.outcome == PASSED:
                result = first._replace(reason=f"{first.reason}; its control, which opts out, runs")
            else:
                result = Result(UNCLEAR, f"its control, which opts out, fails too: {result.reason}")
        elif result.outcome == FAILED and (shards := check.group.control):
            # To empty the card for each would hold up all other checks.
            (queue.append if shards == ALONE else queue.appendleft)(Check(check.item, shards, True))
        self._report.add(check.name, result, self._output(pid))
        for path in self._scratch.glob(f"{pid}.*"):
            path.unlink()

    def _has_room(self, check):
        # One shard stays free, since a check's 4096 MiB are a little more than most cards' shard.
        room, cores = self.gpu.shards - 1 if self.gpu else 0, len(os.sched_getaffinity(0))
        taken = [other.shards for other, _ in self._running.values()]
        return not taken or (sum(taken) + check.shards <= room and len(taken) < 2 * cores)

    def _run_all(self, queue):
        while queue or self._running:
            while queue and self._has_room(queue[0]):
                self._start(queue.popleft())
            time.sleep(0.02)
            for pid, (_, limit) in list(self._running.items()):
                if time.monotonic() > limit:
                    supervisor.kill([*supervisor.descendants(pid), pid])
                if os.waitpid(pid, os.WNOHANG)[0]:
                    self._take_result(pid, queue)

    def _end_checks(self):
        for pid, (check, _) in self._running.items():
            supervisor.kill([*supervisor.descendants(pid), pid])
            if not check.is_control:
                cut = self._report.result_of(check.name)._replace(reason="it was cut short")
                self._report.add(check.name, cut, self._output(pid))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed or session.config.option.collectonly:
            return None
        items = sorted(session.items, key=lambda item: TABLE.index(group_of(item.nodeid)))
        queue = collections.deque(Check(item, group_of(item.nodeid).shards) for item in items)
        for check in queue:
            self._report.expect(check.name, check.group)
        session.config._tmp_path_factory.getbasetemp()  # or each fork would make its own
        supervisor.adopt_orphans()
        for number in ENDING:
            signal.signal(number, _stop)
        signal.alarm(self._seconds)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(supervisor.end_descendants, 5)
            try:
                self._prepare(cleanup)
                self._run_all(queue)
            except machine.Unusable as error:
                self._report.say(f"shardguard: {error}")
                return True
            except Stop as error:
                self._report.fault(f"Stopped: {error}")
                self._end_checks()
            finally:
                signal.alarm(0)
            self.has_passed = self._report.finish()
        return True
