"""One poll: a pass over NVML, at most one job query, and a look at /proc for each process on a GPU."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ..errors import ShardguardError
from ..gpus.card import Reading
from ..gpus.device import Device
from ..gpus.reader import CardReader
from ..node.controller import Jobs
from ..node.owners import Owners
from ..node.site import Site
from ..slurm.cgroups import Owner
from ..text import quote
from . import usage

SOURCES = ("settings", "inventory", "nvml", "controller")


@dataclass
class Snapshot:
    node: str
    time: float
    gpus: list[usage.GpuUse] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # by source; the rest of it is then as last known
    notes: list[str] = field(default_factory=list)
    certain: bool = False  # whether every source, the controller too, has answered in this very poll


class Poller:
    def __init__(self, site: Site, node: str | None, tolerance: int = 0, keep_jobs: float = 0) -> None:
        """The job query brings the whole cluster's queue, so its answer is kept for `keep_jobs` seconds."""
        self._site = site
        self._settings = site.settings()
        self.node = site.node(node, self._settings)
        self.controller = site.controller(self.node)
        self._cards = CardReader(site.timeout)
        self._finder = Owners(site.daemon_uid)
        self._tolerance = tolerance
        self._devices: list[Device] = []
        self._keep_jobs = keep_jobs
        self._jobs = Jobs({}, {})
        self._jobs_until = 0.0
        self._owners: set[Owner] = set()

    def _read_site(self, snapshot: Snapshot) -> None:
        try:
            self._site.reread()
            self._settings = self._site.settings()
            self.controller.installation = self._site.installation()
        except (ShardguardError, OSError) as error:
            snapshot.problems["settings"] = str(error)
        inventory = self._site.devices(self.node, self._settings).inventory()
        if inventory:
            self._devices = inventory.devices
        else:
            snapshot.problems["inventory"] = (
                f"the node {quote(self.node)} has no inventory in {self._settings.state_dir}, so its cards "
                "cannot be matched to Slurm's GPUs; restart its slurmd, or check --node"
            )

    def _read_nvml(self, snapshot: Snapshot) -> Reading | None:
        try:
            reading = self._cards.read()
        except (ShardguardError, OSError) as error:
            snapshot.problems["nvml"] = str(error)
            return None
        snapshot.notes += reading.problems
        return reading

    def _read_jobs(self, snapshot: Snapshot, owners: set[Owner]) -> None:
        try:
            self._jobs = self.controller.jobs()
        except (ShardguardError, OSError) as error:
            snapshot.problems["controller"] = str(error)
            self._jobs_until = 0
            return
        self._jobs_until, self._owners = time.monotonic() + self._keep_jobs, owners
        snapshot.certain = not snapshot.problems

    def poll(self, ask_controller: bool = False) -> Snapshot:
        snapshot = Snapshot(self.node, time.time())
        self._read_site(snapshot)
        reading = self._read_nvml(snapshot)
        # The jobs come after the processes, so that every process's job is among them.
        pids = {pid for card in (reading.cards if reading else ()) for pid in card.processes or ()}
        owners = self._finder.of(pids)
        if ask_controller or time.monotonic() >= self._jobs_until or set(owners.values()) != self._owners:
            self._read_jobs(snapshot, set(owners.values()))
        jobs, ids_by_sluid = self._jobs
        job_of = {pid: owner.job_id or ids_by_sluid.get(owner.sluid, 0) for pid, owner in owners.items()}
        folders = self._site.job_folders(self.node, self._settings)
        snapshot.gpus = usage.account(
            self._devices, reading, jobs, job_of, folders.options, self._settings, self._tolerance
        )
        return snapshot
