"""Keeps a node's inventory current for as long as its slurmd lives. spank/node.c starts it, as root.

One pass would not do: Slurm 22.05 tells no plugin of a reconfiguration, and `state_dir` can vanish.
"""

from __future__ import annotations

import os
import select
import sys
import syslog
import time

from ..errors import ShardguardError
from ..gpus.card import NoDriver, Reading, with_card
from ..gpus.helper import Call
from ..gpus.reader import CardReader
from . import inventory, state
from .slurmd import Slurmd

LOOK_EVERY = 1.0  # seconds, as are the others
SLURMD_TIMEOUT = 60.0
NVML_TIMEOUT = 120.0  # without persistence mode it takes seconds for each GPU
FIRST_RETRY, LAST_RETRY = 5.0, 600.0
NO_SIZE = "NVML gave no memory size"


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
        self._inventory: inventory.Inventory | None = None
        self._seen = inventory.Inventory([], {"": ""})  # the configuration at the last attempt
        self._counts, self._sizes = Backoff(), Backoff()
        self._reader = CardReader(NVML_TIMEOUT)
        self._listing: Call[Reading] | None = None
        self._said: dict[str, str] = {}

    def _say(self, topic: str, problem: object) -> None:
        if problem and self._said.get(topic) != str(problem):
            syslog.syslog(syslog.LOG_WARNING, f"node {self._slurmd.node or '?'}: {topic}: {problem}")
        self._said[topic] = str(problem)

    def _count_shards(self) -> None:
        stamps = self._slurmd.stamps()
        self._seen = inventory.Inventory([], stamps)
        try:
            if not self._slurmd.node:
                self._slurmd.find_name(SLURMD_TIMEOUT)
            devices = self._slurmd.devices(SLURMD_TIMEOUT)
        except ShardguardError as error:
            self._say("cannot list the GPUs", error)
            self._counts.later()
            return
        # What an earlier slurmd found out still holds, until this pass of NVML says otherwise.
        known = self._inventory or inventory.load(self._state_dir, self._slurmd.node, os.geteuid())
        self._inventory = inventory.Inventory(
            inventory.with_cards(devices, known.devices if known else []), stamps
        )
        if any(device.shards for device in devices):
            self._sizes.now()

    def _publish(self) -> None:
        if not self._inventory:
            return
        node_dir, data = f"{self._state_dir}/{self._slurmd.node}", inventory.encode(self._inventory)
        stored = inventory.load(self._state_dir, self._slurmd.node, os.geteuid())
        try:
            if not stored or inventory.encode(stored) != data:
                with state.own_folder(node_dir) as folder:
                    state.replace_file(folder, "inventory", data)
            state.sweep(node_dir)
            self._say("cannot write the inventory", "")
        except OSError as error:
            self._say("cannot write the inventory", error)

    def _start_sizing(self) -> None:
        try:
            self._listing = self._reader.start_listing()
        except (ShardguardError, OSError) as error:
            self._say(NO_SIZE, error)
            self._sizes.later()

    def _take_sizes(self, listing: Call[Reading]) -> None:
        self._listing = None
        try:
            reading = listing.result()
        except ShardguardError as error:
            reading = Reading([], [str(error)], worth_retrying=not isinstance(error, NoDriver))
        if self._inventory:
            self._inventory.devices = [
                with_card(gpu, reading.card_at(gpu.file)) for gpu in self._inventory.devices
            ]
        self._say(NO_SIZE, "; ".join(reading.problems))
        if reading.worth_retrying:
            self._sizes.later()

    def run(self, life: int) -> None:
        """Returns when the file `life` ends."""
        while True:
            if not self._seen.is_current():
                self._counts.now()
            if self._counts.take():
                self._count_shards()
            self._publish()
            if not self._listing and self._sizes.take():
                self._start_sizing()
            listing = self._listing
            ready = select.select([life, listing.fileno()] if listing else [life], [], [], LOOK_EVERY)[0]
            if life in ready:
                return listing.cancel() if listing else None
            if listing and (ready or time.monotonic() > listing.deadline):
                self._take_sizes(listing)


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
