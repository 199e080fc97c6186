"""Keeps a node's inventory current for as long as its slurmd lives. It is a part of the agent.

One pass would not do: Slurm 22.05 tells no plugin of a reconfiguration, and `state_dir` can vanish.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from ..errors import ShardguardError
from ..gpus.card import NoDriver, Reading
from ..gpus.reader import VENDORS, CardReader
from ..inventory import inventory
from ..inventory.slurmd import Slurmd
from ..state import launches, marks, writes
from ..state.job_state import PUBLIC

SLURMD_TIMEOUT = 60.0  # seconds, as are the others
NVML_TIMEOUT = 120.0  # without persistence mode it takes seconds for each GPU
FIRST_RETRY, LAST_RETRY = 5.0, 600.0
SETTLING = 1.5  # after a change of partitions, since more follow and NVML would be in their way
NO_SIZE = "the driver gave no memory size"


class Backoff:
    """When to try again."""

    def __init__(self, due: float = marks.NEVER) -> None:
        self.due, self._wait = due, FIRST_RETRY

    def after(self, seconds: float) -> None:
        self.due, self._wait = time.monotonic() + seconds, FIRST_RETRY

    def later(self) -> None:
        self.due, self._wait = time.monotonic() + self._wait, min(2 * self._wait, LAST_RETRY)

    def is_due(self) -> bool:
        return time.monotonic() >= self.due

    def take(self) -> bool:
        if due := self.is_due():
            self.due = marks.NEVER
        return due


class Keeper:
    def __init__(self, state_dir: str, slurmd: Slurmd, say: Callable[[str, object], None]) -> None:
        self._state_dir, self._slurmd, self._say = state_dir, slurmd, say
        self._inventory: inventory.Inventory | None = None
        self._stamps: dict[str, str] = {}  # of the configuration at the last attempt
        self._has_had_shards = self._shows_jobs = False
        self.counts, self._sizes = Backoff(), Backoff()
        self.cards = CardReader(NVML_TIMEOUT)
        self._layouts = [vendor.layout() for vendor in VENDORS]

    def count_shards(self) -> None:
        """For when `counts` is due. It can take twice SLURMD_TIMEOUT."""
        self._stamps, self._shows_jobs = self._slurmd.stamps(), self._slurmd.shows_jobs()
        self._publish_privacy()  # slurmd -G may take long
        try:
            if not self._slurmd.node:
                self._slurmd.find_name(SLURMD_TIMEOUT)
            devices, alike = self._slurmd.devices(SLURMD_TIMEOUT), self._slurmd.alike()
        except ShardguardError as error:
            self._say("cannot list the GPUs", error)
            self.counts.later()
            return
        # What an earlier slurmd found out still holds, until this pass of NVML says otherwise.
        known = self._inventory or inventory.load(self._state_dir, self._slurmd.node, os.geteuid())
        self._inventory = inventory.Inventory(inventory.with_cards(devices, known), self._stamps, alike)
        if self._inventory.has_shards():
            self._has_had_shards = True
            self._sizes.after(0)

    def is_needless(self) -> bool:
        """Whether the node has no shards. Slurm gives it some only when slurmd starts again."""
        return self._inventory is not None and not self._has_had_shards

    def _publish_privacy(self) -> None:
        self._shows_jobs &= not self.is_needless()  # nothing will follow slurm.conf there
        node_dir = f"{self._state_dir}/{self._slurmd.node}"
        if self._slurmd.node and os.path.exists(f"{node_dir}/{PUBLIC}") != self._shows_jobs:
            (marks.renew if self._shows_jobs else marks.drop)(node_dir, PUBLIC)  # `_publish` reports a fault

    def _publish(self, kept: inventory.Inventory) -> None:
        node_dir, data = f"{self._state_dir}/{self._slurmd.node}", inventory.encode(kept)
        stored = inventory.load(self._state_dir, self._slurmd.node, os.geteuid())
        try:
            if not stored or inventory.encode(stored) != data:
                with writes.own_folder(node_dir) as folder:
                    writes.replace_file(folder, "inventory", data)
                    with contextlib.suppress(OSError):  # it costs only counts
                        launches.reserve(folder)
            writes.sweep(node_dir)
            self._say("cannot write the inventory", "")
        except OSError as error:
            self._say("cannot write the inventory", error)

    def _tend_sizes(self, kept: inventory.Inventory, has_sizes: bool) -> None:
        try:
            if self.cards.answers and (has_sizes or time.monotonic() > self.cards.deadline):
                reading: Reading = self.cards.result()
                kept.devices = reading.describe(kept.devices)
                self._say(NO_SIZE, "; ".join([*reading.failures.values(), *reading.problems]))
                if reading.worth_retrying:
                    self._sizes.later()
            if not self.cards.answers and self._sizes.take():
                self.cards.start_reading(kept.devices, with_processes=False)
        except (ShardguardError, OSError) as error:
            self._say(NO_SIZE, error)
            if not isinstance(error, NoDriver):
                self._sizes.later()

    def follow_configuration(self) -> set[Path]:
        """Has the shards counted again if Slurm's files have changed. Gives the folders of those files."""
        if not self._stamps or not inventory.Inventory([], self._stamps).is_current():
            self._stamps = self._slurmd.stamps()
            self.counts.after(0)
        return {Path(file).parent for file in self._stamps}

    def look(self, has_sizes: bool) -> None:
        """`has_sizes` says that `cards.answers` has become readable."""
        self._publish_privacy()
        if self._inventory:
            self._tend_sizes(self._inventory, has_sizes)
            self._publish(self._inventory)
        # Slurm keeps its list of GPUs until slurmd restarts, so new partitions change only the sizes.
        earlier, self._layouts = self._layouts, [vendor.layout() for vendor in VENDORS]
        if earlier != self._layouts and self._has_had_shards:
            self._sizes.after(SETTLING)
