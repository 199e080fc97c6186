"""One poll: a pass over the cards, root's records of the jobs, and a look at /proc for each GPU process."""

from __future__ import annotations

import time

from ..errors import ShardguardError
from ..gpus.card import Reading
from ..gpus.reader import CardReader, read_here, vendors_of
from ..inventory.device import Device
from ..slurm.job import Job
from ..slurm.owners import Owners
from ..slurm.site import Site
from ..state import launches
from ..state.job_folders import JobFolders
from ..text import quote
from . import usage
from .daemons import Daemons
from .known_jobs import KnownJobs


class Snapshot:
    def __init__(self, node: str, time: float, gpus: list[usage.GpuUse], certain: bool = False) -> None:
        self.node, self.time, self.gpus, self.node_dir = node, time, gpus, ""
        self.certain = certain  # whether every source answered in this very poll, on each job that is over
        self.problems: dict[str, str] = {}  # by source; the rest of it is then as last known
        self.sources: tuple[str, ...] = ()
        self.notes: list[str] = []
        self.launches: dict[str, int] = {}  # by the names of state/launches.py
        self.unplaced: dict[int, int | None] = {}  # as in `Daemons`

    def uses(self) -> list[usage.Use]:
        return [use for gpu in self.gpus for use in gpu.jobs.values()]

    def by_job(self) -> dict[Job, list[usage.Use]]:
        found: dict[Job, list[usage.Use]] = {}
        for use in self.uses():
            found.setdefault(use.job, []).append(use)
        return found

    def is_complete(self, use: usage.Use) -> bool:
        """A process of no job may be a daemon of this one, unless it is another user's."""
        users = {self.unplaced[pid] for pid in use.gpu.strays if pid in self.unplaced}
        return use.over is not None and users.isdisjoint((use.job.uid, None))

    def as_json(self) -> dict[str, object]:
        gpus = [gpu.as_json() for gpu in self.gpus]
        return {"node": self.node, "time": self.time, "gpus": gpus, "problems": self.problems}


class Poller:
    def __init__(
        self, site: Site, node: str | None, tolerance: int = 0, keep_jobs: float = 0, for_agent: bool = False
    ) -> None:
        """Every `keep_jobs` seconds it tries the controller, and renews the records of jobs that are over."""
        self._site = site
        self._settings = site.settings()
        self.node = site.node(node, self._settings)
        self.controller = site.controller(self.node)
        self._read = read_here if for_agent else CardReader(site.timeout).read
        self._finder, self._daemons = Owners(site.daemon_uid), Daemons(site.daemon_uid)
        self._tolerance = tolerance
        self._devices: list[Device] = []
        self._jobs = KnownJobs(self.controller, keep_jobs, for_agent)

    @property
    def node_dir(self) -> str:
        return f"{self._settings.state_dir}/{self.node}"

    def folders(self) -> JobFolders:
        return self._site.job_folders(self.node, self._settings)

    def _read_site(self, snapshot: Snapshot) -> None:
        try:
            self._site.reread()
            self._settings = self._site.settings()
            self.controller.installation = self._site.installation()
        except (ShardguardError, OSError) as error:
            snapshot.problems["settings"] = str(error)
        inventory = self._site.inventory(self.node, self._settings)
        if inventory:
            self._devices = inventory.devices
        else:
            snapshot.problems["inventory"] = (
                f"the node {quote(self.node)} has no inventory in {self._settings.state_dir}, so its cards "
                "cannot be matched to Slurm's GPUs; restart its slurmd, or check --node"
            )

    def _read_cards(self, snapshot: Snapshot) -> Reading | None:
        drivers = [vendor.SOURCE for vendor in vendors_of(self._devices)]
        snapshot.sources = ("settings", "inventory", *drivers, "controller")
        try:
            reading = self._read(self._devices)
        except (ShardguardError, OSError) as error:
            snapshot.problems.update(dict.fromkeys(drivers, str(error)))
            return None
        snapshot.problems.update(reading.failures)
        snapshot.notes += reading.problems
        return reading

    def poll(self, ask_controller: bool = False, renew: bool = True) -> Snapshot:
        """With `ask_controller`, each job that is over is judged by a fresh record.

        Without `renew`, the controller is asked only about the jobs of which root has no record.
        """
        snapshot = Snapshot(self.node, time.time(), [])
        self._read_site(snapshot)
        reading = self._read_cards(snapshot)
        # The jobs come after the processes, so that every process's job is among them.
        pids = {pid for card in (reading.cards if reading else ()) for pid in card.processes or ()}
        owners, folders, known = self._finder.of(pids), self.folders(), self._jobs
        owners.update(self._daemons.of(pids - owners.keys(), folders))
        snapshot.node_dir, snapshot.unplaced = self.node_dir, self._daemons.unplaced
        known.gather(folders, set(owners.values()))
        job_of = {pid: known.id_of(owner) for pid, owner in owners.items()}

        def find_those_over() -> set[int]:
            snapshot.gpus = usage.account(
                self._devices, reading, known.jobs, job_of, folders.options, self._settings, self._tolerance
            )
            uses = (use for use in snapshot.uses() if use.over)
            return {use.job.id for use in uses if ask_controller or use.policy in usage.ACTED_ON}

        over = find_those_over()
        if renew and known.renew(over, at_once=ask_controller):
            over = find_those_over()
        if known.problem:
            snapshot.problems["controller"] = known.problem
        snapshot.certain = not snapshot.problems and known.are_fresh(over)
        snapshot.launches = launches.read(self._settings.state_dir, self.node)
        return snapshot
