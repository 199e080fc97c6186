"""The job that `explain`, `exec` or `login` is about, and the policy's decision for it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from .. import budget, option, policy
from ..errors import SetupError, ShardguardError, SlurmError
from ..inventory.devices import likely_vendor
from ..layers import ranks
from ..layers.files import Files
from ..plan import Plan
from ..settings import LAYERS, Settings
from ..sizes import is_count
from ..slurm import allocation, command, dmem, gres, hostlist, listing, scontrol
from ..slurm.decided import Decided
from ..slurm.job import Job, Step
from ..slurm.owners import Owner, Owners
from ..slurm.site import NotEnabled, Site
from ..slurm.variables import step_of

REASONS = {**budget.REASONS, "not_enabled": "the plugin is not enabled on this cluster"}


class Caller:
    """This process: its cluster, its node (None on a login node), and its job (0 outside one)."""

    def __init__(self, site: Site, node: str | None = None) -> None:
        self.site = site
        self.settings = site.settings() if site.plugstack.ours else Settings()
        self.node = site.find_node(node, self.settings)
        # An ssh login that Slurm has adopted has a job too, whatever its variables say.
        owner = Owners(site.daemon_uid).of([os.getpid()]).get(os.getpid(), Owner(0))
        self.job_id = owner.job_id
        if owner.sluid and self.node:
            with contextlib.suppress(ShardguardError):  # the variables may still tell
                job = self._stored(owner) or site.controller(self.node).find([owner])[0]
                self.job_id = job.id if job else 0

    def _stored(self, owner: Owner) -> Job | None:
        return self.site.job_folders(self.node, self.settings).record_of(owner) if self.node else None

    def _only_job(self) -> str:
        where = [f"--nodelist={self.node}"] if self.node else []
        mine = ("--all", "--noheader", f"--user={os.getuid()}", "--states=running", "--format=%A", *where)
        jobs = command.run(self.site.timeout, "squeue", *mine).split()
        if len(jobs) != 1:
            have = "several running: " + " ".join(sorted(jobs, key=int)[:10]) if jobs else "none running"
            raise SlurmError(f"this is no job's shell, and you have {have}; name one by its JOBID")
        return jobs[0]

    def job_here(self, job_id: int, step_env: Mapping[str, str] | None = None) -> RunningJob:
        """One that is known to run on this node, so that Slurm need not list it."""
        assert self.node
        listed = listing.Listed(job_id, "", "RUNNING", os.getuid(), self.node)
        return RunningJob(self, listed, self.node, step_env)

    def find(
        self, wanted: str | None, node: str | None, env: Mapping[str, str], only_here: bool
    ) -> RunningJob:
        """With `only_here`, the job's other nodes are of no interest."""
        named = env.get("SLURM_JOB_ID", "") if is_count(env.get("SLURM_JOB_ID", "")) else ""
        in_step = named and env.get("SLURMD_NODENAME") and wanted in (None, named)
        if in_step and self.node and node in (None, self.node):
            # The parts of a heterogeneous step have the leader's SLURM_JOB_ID.
            return self.job_here(self.job_id or int(named), env)
        wanted = wanted or named or str(self.job_id or self._only_job())
        job_id = int(wanted) if only_here and self.node and is_count(wanted) else 0
        if job_id and (job_id == self.job_id or self._stored(Owner(job_id))):
            return self.job_here(job_id)
        running = listing.running(self.site.timeout, wanted)
        listed = next((one for one in running if wanted in (str(one.id), one.label)), running[0])
        nodes = hostlist.expand(listed.hosts)
        node = node or next((name for name in nodes if name == self.node), nodes[0])
        if node not in nodes:
            raise SlurmError(f"job {listed.id} does not run on {node}, but on {', '.join(nodes[:10])}")
        job = RunningJob(self, listed, node)
        if len(nodes) > 1 and not only_here:
            job.notes.append(f"the job has {len(nodes)} nodes; --node chooses another")
        return job


class RunningJob:
    """On one of its nodes: as a whole, or the step whose task has the environment `step_env`."""

    def __init__(
        self, caller: Caller, listed: listing.Listed, node: str, step_env: Mapping[str, str] | None = None
    ) -> None:
        self.site, self.settings = caller.site, caller.settings
        self.listed, self.id, self.node = listed, listed.id, node
        self._folders = self.site.job_folders(node, self.settings)
        self._inventory = self.site.inventory(node, self.settings)
        self.is_here = self._inventory is not None or node == caller.node  # whether this machine is the node
        self.has_caller = caller.job_id == self.id
        self.record = self._folders.record_of(Owner(self.id))  # root's costs no request, and no wait
        self.notes: list[str] = []
        self.step: str | None = None
        self.flag = ""  # its `--shardguard`
        self.held = allocation.Allocation(None, None, [])
        self.plan: Plan | None = None
        self.reason, self.layers = "", self.settings.layers
        options = self._folders.options(self.id)
        if step_env:
            self._decide_step(step_env, options or {})
        else:
            self._decide_job(options)
        if not (self.site.plugstack.ours or policy.DECIDED in (step_env or ()) or self.reason == "no_shards"):
            self.plan, self.reason = None, "not_enabled"

    def files(self) -> Files:
        with contextlib.suppress(ShardguardError):
            found = self.site.installation()
            return Files(str(found.packages / "shardguard"), str(found.guard), self._folders.ledger(self.id))
        return Files("", "", self._folders.ledger(self.id))

    def _ask_slurm(self) -> Job:
        try:
            return self.site.controller(self.node).ask(lambda api: api.job(self.id))
        except (SetupError, NotEnabled):  # a login node may lack the bindings
            return scontrol.parts(self.id, self.node)[0]

    def _decide(self, step: Step | None, env: Mapping[str, str]) -> None:
        job = self.record = self.record or self._ask_slurm()
        devices = self._inventory.devices if self._inventory else []
        if not devices and not all(shards.total for shards in gres.job_shards(job.detail).values()):
            devices = gres.node_devices(scontrol.node_gres(self.node))
            self.notes.append("this Slurm gives only the node's total of shards, taken as spread evenly")
        vendor = likely_vendor() if self.is_here else ""
        limited = dmem.limited_regions() if self.is_here and self.has_caller else None
        if step:
            self.held = allocation.resolve(
                step, env, job, devices, self.settings, vendor=vendor, limited=limited
            )
        else:
            self.held = allocation.of_job(job, devices, self.settings, vendor, limited or ())
        decision = budget.decide(self.held, self.settings, option.parse(self.flag) or option.Request())
        self.plan, self.reason, self.layers = decision.plan, decision.reason, decision.layers or self.layers
        if decision.off_ignored:
            self.notes.append("this site ignores an opt-out (allow_off=no)")

    def _decide_job(self, options: Mapping[str, str] | None) -> None:
        # A job that srun made has no batch step, and its option is that of its first step.
        self.flag = next((options[s] for s in ("batch", "interactive", "0") if options and s in options), "")
        self._decide(None, {})
        if self.plan and options is None:
            when = " while a step runs there" if self.is_here else ""
            self.notes.append(f"an opt-out or procs=N can be seen only on {self.node}{when}")

    def _decide_step(self, env: Mapping[str, str], options: Mapping[str, str]) -> None:
        """What the launch left in the environment comes first, as the settings may have changed since."""
        step, launch = step_of(env), Decided(env)
        if step.is_whole_job and "interactive" in options:
            step.name = "interactive"
        self.step, self.flag = step.name, options.get(step.name, "")
        try:
            self._decide(step, env)
        except ShardguardError as error:
            if launch.job is None:
                raise
            self.notes.append(f"this is only what the launch left in the environment: {error}")
        if launch.job != env["SLURM_JOB_ID"] or launch.reason not in ("", *REASONS):
            return
        self.reason, self.layers = launch.reason, tuple(name for name in LAYERS if name in launch.layers)
        if self.reason and self.reason not in budget.ONLY_REPORTED:
            self.plan = None
        with contextlib.suppress(ValueError):
            if own := ranks.own_plan(env):
                self.plan, self.step = own, own.step
