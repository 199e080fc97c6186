"""The job that `explain` is about, and the policy's decision for it."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import budget, option, plan, policy, standalone
from ..errors import SetupError, ShardguardError, SlurmError
from ..gpus.device import Device
from ..layers.apply import Files
from ..monitor import usage
from ..node.owners import Owners
from ..node.site import NotEnabled, Site
from ..settings import LAYERS, Settings
from ..sizes import is_count
from ..slurm import allocation, command, gres, listing, scontrol
from ..slurm.job import Job, Step

REASONS = {**budget.REASONS, "not_enabled": "the plugin is not enabled on this cluster"}


@dataclass
class Subject:
    job_id: int
    node: str
    settings: Settings
    files: Files
    step: str | None = None  # None for the whole job, as seen from outside its steps
    is_inside: bool = False  # whether this command's environment is one that should have the cap
    is_here: bool = False  # whether this machine is the node
    job: Job | None = None
    devices: list[Device] = field(default_factory=list)
    held: allocation.Allocation | None = None
    flag: str = ""
    plan: plan.Plan | None = None
    reason: str = ""
    layers: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def _own_job(site: Site, node: str | None) -> int:
    """That of this process, which an ssh login that Slurm has adopted has too."""
    owner = Owners(site.daemon_uid).of([os.getpid()]).get(os.getpid())
    if owner and owner.sluid and node:
        with contextlib.suppress(ShardguardError):  # the variables may still tell
            return site.controller(node).jobs().ids_by_sluid.get(owner.sluid, 0)
    return owner.job_id if owner else 0


def _only_job(site: Site, node: str | None) -> str:
    where = [f"--nodelist={node}"] if node else []
    mine = ("--all", "--noheader", f"--user={os.getuid()}", "--states=running", "--format=%A", *where)
    jobs = command.run(site.timeout, "squeue", *mine).split()
    if len(jobs) != 1:
        have = "several running: " + " ".join(sorted(jobs, key=int)[:10]) if jobs else "none running"
        raise SlurmError(f"this is no job's shell, and you have {have}; name one: shardguard explain JOBID")
    return jobs[0]


def _files(site: Site) -> Files:
    try:
        installation = site.installation()
    except ShardguardError:
        return Files("")
    return Files(str(installation.packages / "shardguard"), str(installation.guard))


def _load(site: Site, subject: Subject) -> None:
    """The job's record and its node's GPUs. A login node may have neither the bindings nor an inventory."""
    try:
        subject.job = site.controller(subject.node).job(subject.job_id)
    except (SetupError, NotEnabled):
        subject.job = scontrol.job(subject.job_id, subject.node)
    if not subject.devices and not all(s.total for s in gres.job_shards(subject.job.detail).values()):
        subject.devices = site.devices(subject.node, subject.settings).find(
            lambda: scontrol.node_gres(subject.node)
        )
        subject.notes.append(
            "this Slurm gives only the node's total of shards, which is taken as spread evenly"
        )


def _decide(subject: Subject, held: allocation.Allocation) -> None:
    decision = budget.decide(held, subject.settings, option.parse(subject.flag) or option.Request())
    subject.held, subject.plan, subject.reason = held, decision.plan, decision.reason
    if decision.off_ignored:
        subject.notes.append("this site ignores an opt-out (allow_off=no)")


def _in_step(site: Site, subject: Subject, env: Mapping[str, str], options: Mapping[str, str]) -> None:
    """What the launch left in the environment comes first, as the settings may have changed since."""
    step: Step = standalone.step_of(env)
    if step.is_whole_job and "interactive" in options:
        step.name = "interactive"
    subject.step, subject.flag = step.name, options.get(step.name, "")
    launch = dict(word.partition("=")[::2] for word in env.get(policy.DECIDED, "").split())
    try:
        _load(site, subject)
        _decide(subject, allocation.resolve(step, env, subject.job, subject.devices, subject.settings))
    except ShardguardError as error:
        if not launch:
            raise
        subject.notes.append(f"this is only what the launch recorded: {error}")
    if launch.get("job") != env["SLURM_JOB_ID"] or launch.get("reason", "no_shards") not in REASONS:
        return
    subject.reason = launch.get("reason", "")
    subject.layers = tuple(name for name in LAYERS if name in launch.get("layers", "").split(","))
    if subject.reason and subject.reason not in budget.ONLY_REPORTED:
        subject.plan = None
    with contextlib.suppress(ValueError):
        subject.plan = plan.Plan.decode(env.get(plan.VARIABLE, ""))
        subject.step = subject.plan.step


def _whole_job(site: Site, subject: Subject, options: Mapping[str, str] | None) -> None:
    _load(site, subject)
    assert subject.job
    # A job that srun made has no batch step, and its option is that of its first step.
    subject.flag = next((options[s] for s in ("batch", "interactive", "0") if options and s in options), "")
    _decide(subject, usage.job_allocation(subject.job, subject.devices, subject.settings))
    if subject.plan and options is None:
        subject.notes.append(f"an opt-out or procs=N can be seen only on {subject.node}")


def find(args: argparse.Namespace, env: Mapping[str, str]) -> Subject:
    site = Site(args.plugstack, args.timeout)
    enabled = bool(site.plugstack.ours)
    settings = site.settings() if enabled else Settings()
    here = site.find_node(None, settings)
    named = env.get("SLURM_JOB_ID", "") if is_count(env.get("SLURM_JOB_ID", "")) else ""
    in_step = bool(named and env.get("SLURMD_NODENAME")) and args.job in (None, named)
    own = _own_job(site, here)
    if in_step and args.node in (None, here) and here:
        job_id, nodes = own or int(named), [here]  # the parts of a heterogeneous step have the leader's id
    else:
        in_step = False
        job_id, nodes = listing.locate(site.timeout, args.job or named or str(own or _only_job(site, here)))
    node = args.node or (here if here in nodes else nodes[0])
    if node not in nodes:
        raise SlurmError(f"job {job_id} does not run on {node}, but on {', '.join(nodes[:10])}")

    inventory = site.devices(node, settings).inventory()
    subject = Subject(job_id, node, settings, _files(site), layers=settings.layers)
    subject.is_here = node == here or inventory is not None
    subject.is_inside = in_step or own == job_id or (not args.job and plan.VARIABLE in env)
    subject.devices = inventory.devices if inventory else []
    if len(nodes) > 1:
        subject.notes.append(f"the job has {len(nodes)} nodes; --node chooses another")
    records = site.job_folders(node, settings)
    subject.files.ledger = records.ledger(job_id)
    if in_step:
        _in_step(site, subject, env, records.options(job_id) or {})
    else:
        _whole_job(site, subject, records.options(job_id))
    if not enabled and not (in_step and policy.DECIDED in env) and subject.reason != "no_shards":
        subject.plan, subject.reason = None, "not_enabled"
    return subject
