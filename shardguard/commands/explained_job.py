"""The job that `explain`, `exec` or `login` is about, and the policy's decision for it."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import budget, option, plan, policy
from ..errors import SetupError, ShardguardError, SlurmError
from ..hook.caps import workers
from ..inventory.device import Device
from ..inventory.devices import likely_vendor
from ..layers import ranks
from ..layers.files import Files
from ..settings import LAYERS, Settings
from ..sizes import is_count
from ..slurm import allocation, command, dmem, gres, hostlist, listing, scontrol
from ..slurm.decided import Decided
from ..slurm.job import Job
from ..slurm.owners import Owner, Owners
from ..slurm.site import NotEnabled, Site
from ..slurm.variables import step_of

REASONS = {**budget.REASONS, "not_enabled": "the plugin is not enabled on this cluster"}


@dataclass
class ExplainedJob:
    site: Site
    job_id: int
    node: str
    settings: Settings
    files: Files
    step: str | None = None  # None for the whole job, as seen from outside its steps
    is_inside: bool = False  # whether this command's environment is one that should have the cap
    is_here: bool = False  # whether this machine is the node
    host_job: int = 0  # the job that this process is in, if any
    job: Job | None = None
    listed: listing.Listed | None = None  # where the job had to be looked up
    devices: list[Device] = field(default_factory=list)
    held: allocation.Allocation | None = None
    flag: str = ""
    plan: plan.Plan | None = None
    workers: int = 1  # how many of a launcher's workers divide this task's part of a GPU
    reason: str = ""
    layers: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def _own_job(site: Site, node: str | None) -> int:
    """That of this process, which an ssh login that Slurm has adopted has too."""
    owner = Owners(site.daemon_uid).of([os.getpid()]).get(os.getpid())
    if owner and owner.sluid and node:
        with contextlib.suppress(ShardguardError):  # the variables may still tell
            stored = site.job_folders(node, site.settings()).record_of(owner)
            job = stored or site.controller(node).find([owner])[0]
            return job.id if job else 0
    return owner.job_id if owner else 0


def _only_job(site: Site, node: str | None, name: str) -> str:
    where = [f"--nodelist={node}"] if node else []
    mine = ("--all", "--noheader", f"--user={os.getuid()}", "--states=running", "--format=%A", *where)
    jobs = command.run(site.timeout, "squeue", *mine).split()
    if len(jobs) != 1:
        have = "several running: " + " ".join(sorted(jobs, key=int)[:10]) if jobs else "none running"
        raise SlurmError(f"this is no job's shell, and you have {have}; name one: shardguard {name} JOBID")
    return jobs[0]


def _files(site: Site) -> Files:
    try:
        installation = site.installation()
    except ShardguardError:
        return Files("")
    return Files(str(installation.packages / "shardguard"), str(installation.guard))


def _stored(site: Site, settings: Settings, job_id: int, node: str) -> Job | None:
    """Root's record. It costs none of the user's requests under Slurm's rate limit, and no wait."""
    return site.job_folders(node, settings).record_of(Owner(job_id))


def _load(site: Site, explained: ExplainedJob) -> None:
    """The job's record and its node's GPUs. A login node may have neither the bindings nor an inventory."""
    if not explained.job:
        try:
            explained.job = site.controller(explained.node).ask(lambda api: api.job(explained.job_id))
        except (SetupError, NotEnabled):
            explained.job = scontrol.parts(explained.job_id, explained.node)[0]
        explained.job.following(_stored(site, explained.settings, explained.job_id, explained.node))
    if not explained.devices and not all(s.total for s in gres.job_shards(explained.job.detail).values()):
        explained.devices = gres.node_devices(scontrol.node_gres(explained.node))
        explained.notes.append(
            "this Slurm gives only the node's total of shards, which is taken as spread evenly"
        )


def _from_kernel(explained: ExplainedJob) -> tuple[str, list[str] | None]:
    """The `vendor` and `limited` of `allocation.resolve`."""
    if not explained.is_here:
        return "", None
    return likely_vendor(), dmem.limited_regions() if explained.host_job == explained.job_id else None


def _decide(explained: ExplainedJob, held: allocation.Allocation) -> None:
    decision = budget.decide(held, explained.settings, option.parse(explained.flag) or option.Request())
    explained.held, explained.plan, explained.reason = held, decision.plan, decision.reason
    explained.layers = decision.layers or explained.layers
    if decision.off_ignored:
        explained.notes.append("this site ignores an opt-out (allow_off=no)")


def _in_step(site: Site, explained: ExplainedJob, env: Mapping[str, str], options: Mapping[str, str]) -> None:
    """What the launch left in the environment comes first, as the settings may have changed since."""
    step = step_of(env)
    if step.is_whole_job and "interactive" in options:
        step.name = "interactive"
    explained.step, explained.flag = step.name, options.get(step.name, "")
    launch = Decided(env)
    try:
        _load(site, explained)
        vendor, limited = _from_kernel(explained)
        known = explained.job, explained.devices, explained.settings
        _decide(explained, allocation.resolve(step, env, *known, vendor=vendor, limited=limited))
    except ShardguardError as error:
        if launch.job is None:
            raise
        explained.notes.append(f"this is only what the launch recorded: {error}")
    if launch.job != env["SLURM_JOB_ID"] or launch.reason not in ("", *REASONS):
        return
    explained.reason = launch.reason
    explained.layers = tuple(name for name in LAYERS if name in launch.layers)
    if explained.reason and explained.reason not in budget.ONLY_REPORTED:
        explained.plan = None
    with contextlib.suppress(ValueError):
        if own := ranks.own_plan(env):
            explained.plan, explained.step = own, own.step
    if explained.plan and "python" in explained.layers:
        explained.workers = workers(explained.plan, env)


def _whole_job(site: Site, explained: ExplainedJob, options: Mapping[str, str] | None) -> None:
    _load(site, explained)
    assert explained.job
    # A job that srun made has no batch step, and its option is that of its first step.
    explained.flag = next((options[s] for s in ("batch", "interactive", "0") if options and s in options), "")
    vendor, limited = _from_kernel(explained)
    held = allocation.of_job(explained.job, explained.devices, explained.settings, vendor, limited or ())
    _decide(explained, held)
    if explained.plan and options is None:
        when = "while a step runs there" if explained.is_here else ""
        explained.notes.append(f"an opt-out or procs=N can be seen only on {explained.node} {when}".strip())


def _on_node(site: Site, settings: Settings, job_id: int, node: str) -> ExplainedJob:
    """With what the node's `state_dir` has of it, where that is on this machine."""
    inventory = site.inventory(node, settings)
    explained = ExplainedJob(site, job_id, node, settings, _files(site), layers=settings.layers)
    explained.is_here = inventory is not None
    explained.devices = inventory.devices if inventory else []
    explained.files.ledger = site.job_folders(node, settings).ledger(job_id)
    return explained


def find(args: argparse.Namespace, env: Mapping[str, str], on_this_node: bool = False) -> ExplainedJob:
    """With `on_this_node`, the job's other nodes are of no interest, so root's record here will do."""
    site = Site(args.plugstack, args.timeout)
    enabled = bool(site.plugstack.ours)
    settings = site.settings() if enabled else Settings()
    here = site.find_node(args.node if on_this_node else None, settings)
    named = env.get("SLURM_JOB_ID", "") if is_count(env.get("SLURM_JOB_ID", "")) else ""
    in_step = bool(named and env.get("SLURMD_NODENAME")) and args.job in (None, named)
    own, listed = _own_job(site, here), None
    if in_step and args.node in (None, here) and here:
        job_id, nodes = own or int(named), [here]  # the parts of a heterogeneous step have the leader's id
    else:
        in_step, wanted = False, args.job or named or str(own or _only_job(site, here, args.command))
        is_plain = on_this_node and is_count(wanted)
        if here and is_plain and (wanted == str(own) or _stored(site, settings, int(wanted), here)):
            job_id, nodes = int(wanted), [here]
        else:
            running = listing.running(site.timeout, wanted)
            listed = next((one for one in running if wanted in (str(one.id), one.label)), running[0])
            job_id, nodes = listed.id, hostlist.expand(listed.hosts)
    node = args.node or (here if here in nodes else nodes[0])
    if node not in nodes:
        raise SlurmError(f"job {job_id} does not run on {node}, but on {', '.join(nodes[:10])}")

    explained = _on_node(site, settings, job_id, node)
    explained.is_here |= node == here
    explained.is_inside = in_step or own == job_id or (not args.job and plan.VARIABLE in env)
    explained.host_job, explained.listed = own, listed
    explained.job = _stored(site, settings, job_id, node) if on_this_node else None
    if len(nodes) > 1 and not on_this_node:
        explained.notes.append(f"the job has {len(nodes)} nodes; --node chooses another")
    options = site.job_folders(node, settings).options(job_id)
    if in_step:
        _in_step(site, explained, env, options or {})
    else:
        _whole_job(site, explained, options)
    if not enabled and not (in_step and policy.DECIDED in env) and explained.reason != "no_shards":
        explained.plan, explained.reason = None, "not_enabled"
    return explained


def of_login(args: argparse.Namespace) -> ExplainedJob | None:
    """The job that Slurm has put this process in, whatever its variables say. None where no cap can apply."""
    site = Site(args.plugstack, args.timeout)
    if not site.plugstack.ours:
        return None
    settings = site.settings()
    node = site.node(args.node, settings)
    job_id = _own_job(site, node)
    explained = _on_node(site, settings, job_id, node)
    if not job_id or (explained.is_here and not any(device.shards for device in explained.devices)):
        return None
    explained.is_here = explained.is_inside = True
    explained.host_job = job_id
    explained.job = _stored(site, settings, job_id, node)
    _whole_job(site, explained, site.job_folders(node, settings).options(job_id))
    return explained
