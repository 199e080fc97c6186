"""Keeps a node's inventory current for as long as its slurmd lives. spank/node.c starts it, as root.

One pass would not do: Slurm 22.05 tells no plugin of a reconfiguration, and `state_dir` can vanish.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
import syslog
import time

from ..errors import ShardguardError
from . import cards, state, store
from .slurmd import Slurmd

LOOK_EVERY = 1.0  # seconds, as are the others
SLURMD_TIMEOUT = 60.0
NVML_TIMEOUT = 120.0  # without persistence mode it takes seconds for each GPU
FIRST_RETRY, LAST_RETRY = 5.0, 600.0


class Backoff:
    """When to try again."""

    def __init__(self) -> None:
        self.due = float("inf")
        self._wait = FIRST_RETRY

    def now(self) -> None:
        self.due, self._wait = 0.0, FIRST_RETRY

    def later(self) -> None:
        self.due, self._wait = time.monotonic() + self._wait, min(2 * self._wait, LAST_RETRY)

    def take(self) -> bool:
        due = time.monotonic() >= self.due
        self.due = float("inf") if due else self.due
        return due


class Keeper:
    def __init__(self, state_dir: str, slurmd: Slurmd) -> None:
        self._state_dir = state_dir
        self._slurmd = slurmd
        self._inventory: store.Inventory | None = None
        self._seen = store.Inventory([], {"": ""})  # the configuration at the last attempt
        self._counts, self._sizes = Backoff(), Backoff()
        self._nvml: cards.Pass | None = None
        self._nvml_deadline = 0.0
        self._said: dict[str, str] = {}

    def _say(self, topic: str, problem: object) -> None:
        if problem and self._said.get(topic) != str(problem):
            syslog.syslog(syslog.LOG_WARNING, f"node {self._slurmd.node or '?'}: {topic}: {problem}")
        self._said[topic] = str(problem)

    def _count_shards(self) -> None:
        stamps = self._slurmd.stamps()
        self._seen = store.Inventory([], stamps)
        try:
            if not self._slurmd.node:
                self._slurmd.find_name(SLURMD_TIMEOUT)
            devices = self._slurmd.devices(SLURMD_TIMEOUT)
        except ShardguardError as error:
            self._say("cannot list the GPUs", error)
            self._counts.later()
            return
        # What an earlier slurmd found out still holds, until this pass of NVML says otherwise.
        known = self._inventory or store.load(self._state_dir, self._slurmd.node, os.geteuid())
        self._inventory = store.Inventory(store.with_cards(devices, known.devices if known else []), stamps)
        if any(device.shards for device in devices):
            self._sizes.now()

    def _publish(self) -> None:
        if not self._inventory:
            return
        node_dir, data = f"{self._state_dir}/{self._slurmd.node}", store.encode(self._inventory)
        stored = store.load(self._state_dir, self._slurmd.node, os.geteuid())
        try:
            if not stored or store.encode(stored) != data:
                with state.own_folder(node_dir) as folder:
                    state.replace_file(folder, "inventory", data)
            state.sweep(node_dir)
            self._say("cannot write the inventory", "")
        except OSError as error:
            self._say("cannot write the inventory", error)

    def _take_sizes(self, nvml: cards.Pass) -> None:
        nvml.finish(self._inventory.devices if self._inventory else [])
        self._say("NVML gave no memory size", nvml.problem)
        if nvml.retry:
            self._sizes.later()
        self._nvml = None

    def run(self, life: int) -> None:
        """Returns when the file `life` ends."""
        while True:
            if not self._seen.is_current():
                self._counts.now()
            if self._counts.take():
                self._count_shards()
            self._publish()
            if not self._nvml:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(-1, os.WNOHANG)  # an earlier pass, whose exit the driver may hold up
            if not self._nvml and self._sizes.take():
                self._nvml, self._nvml_deadline = cards.Pass(), time.monotonic() + NVML_TIMEOUT
            ready = select.select([life, self._nvml.fileno()] if self._nvml else [life], [], [], LOOK_EVERY)[
                0
            ]
            if self._nvml and (life in ready or time.monotonic() > self._nvml_deadline):
                self._nvml.kill()  # the next pass starts only once this one has really gone
            if life in ready:
                return
            if self._nvml and ready:
                self._take_sizes(self._nvml)


def main() -> None:
    state_dir, node, program, arguments = sys.argv[2:6]
    os.umask(0o022)
    syslog.openlog("shardguard", syslog.LOG_PID, syslog.LOG_DAEMON)
    try:
        Keeper(state_dir, Slurmd.started_as(program, node, arguments.splitlines()[1:])).run(
            sys.stdin.fileno()
        )
    except Exception as error:
        syslog.syslog(syslog.LOG_ERR, f"the inventory has stopped until slurmd restarts: {error!r}")
        raise
