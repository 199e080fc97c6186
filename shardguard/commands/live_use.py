"""What running jobs use of their GPUs now, from any machine of the cluster.

Only a job's node can read its GPUs. For another node, a short step of the job runs `status --json` there.
So Slurm decides who may look, and no node has to listen.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .. import option
from ..errors import ShardguardError
from ..slurm import overlap
from ..slurm.listing import Listed
from ..slurm.owners import Owners
from ..slurm.site import Site
from ..text import quote
from .status import glance

STEP_NAME = "shardguard-status"
MOST_STEPS = 8  # each costs a few of the 30 requests that Slurm's rate limit gives a user
AT_ONCE = 4

Report = Mapping[str, Any]  # that of `status --json`


@dataclass
class OnGpu:
    """One job on one GPU. These are keys of the JSON."""

    node: str
    index: int | None
    uuid: str | None
    type: str
    shards: int
    shards_per_gpu: int
    used_bytes: int | None
    budget_bytes: int | None
    over: bool | None
    policy: str
    pids: list[int]


@dataclass
class JobUse:
    job: Listed
    nodes: list[str]
    name: str | None = None
    gpus: dict[str, list[OnGpu]] = field(default_factory=dict)  # by node, once that has been read
    problems: dict[str, str] = field(default_factory=dict)  # by node: why some use there is unknown

    def unread(self) -> list[str]:
        return [node for node in self.nodes if node not in self.gpus and node not in self.problems]

    def take(self, node: str, report: Report, is_final: bool) -> None:
        """Another job's step may not see this job's GPUs, so such a report counts only if it is complete."""
        own = [(gpu, job) for gpu in report["gpus"] for job in gpu["jobs"] if job["id"] == self.job.id]
        unknown = [gpu["problem"] for gpu, job in own if job["used_bytes"] is None]
        if (unknown or not own) and not is_final:
            return
        same = ("used_bytes", "budget_bytes", "over", "policy", "pids")
        self.gpus[node] = [
            OnGpu(
                node,
                gpu["index"],
                gpu["uuid"],
                gpu["type"],
                job["shards"],
                gpu["shards"],
                *map(job.get, same),
            )
            for gpu, job in own
        ]
        self.name = own[0][1]["name"] if own else self.name
        causes = [*filter(None, [*report["problems"].values(), *unknown])]
        if unknown or (causes and not own):
            self.problems[node] = causes[0] if causes else "NVML does not say what its processes hold"


def _read_here(site: Site, uses: Sequence[JobUse], node: str, tolerance: int, in_job: bool) -> None:
    """In a job, a device cgroup may hide the other jobs' GPUs."""
    concerned = [use for use in uses if node in use.unread()]
    if not concerned:
        return
    owner = Owners(site.daemon_uid).of([os.getpid()]).get(os.getpid())
    try:
        report = glance(site, node, tolerance)
    except ShardguardError as error:
        for use in concerned:
            use.problems[node] = str(error)
        return
    for use in concerned:
        is_own = use.job.uid == os.getuid()
        if is_own or any(job["id"] == use.job.id for job in _jobs_in(report)):
            use.take(node, report, is_final=in_job or not is_own or not owner or owner.job_id == use.job.id)


def _jobs_in(report: Report) -> list[Report]:
    return [job for gpu in report["gpus"] for job in gpu["jobs"]]


def _parse(output: str) -> Report | str:
    """The node's report, or why there is none. Its standard error may come before the JSON."""
    try:
        report: Report = json.JSONDecoder().raw_decode(output, output.index('{  "'))[0]
    except ValueError:
        return f"`shardguard status` failed there: {quote(output)}"
    return str(report["error"]) if "error" in report else report


def _ask(site: Site, job: Listed, nodes: list[str], tolerance: int) -> dict[str, Report | str]:
    try:
        command = [str(site.installation().command), "status", "--json", f"--timeout={site.timeout:f}"]
        command += [f"--tolerance={tolerance >> 10}K"] * bool(tolerance >> 10)
        outputs = overlap.outputs(
            job,
            nodes,
            command,
            name=STEP_NAME,
            variables={option.TWIN: "quiet"},  # the caller's might be `off`, which would opt the job out
            patience=site.timeout,
            timeout=2 * site.timeout,  # for NVML, and for the controller
        )
    except ShardguardError as error:
        return dict.fromkeys(nodes, str(error))
    return {node: _parse(outputs.get(node, "")) for node in nodes}


def _next_steps(uses: Sequence[JobUse]) -> list[tuple[JobUse, list[str]]]:
    """At most one on each node, since its report may serve the other jobs there."""
    steps: list[tuple[JobUse, list[str]]] = []
    taken: set[str] = set()
    for use in uses:
        nodes = use.unread()
        if nodes and taken.isdisjoint(nodes) and not _why_no_step(use.job):
            steps.append((use, nodes))
            taken.update(nodes)
    return steps


def _why_no_step(job: Listed) -> str:
    if job.uid != os.getuid():
        return "only the job's owner can read its use from another machine; run this on its node"
    return "Slurm starts no step in a suspended job; run this on its node" * (job.state == "SUSPENDED")


def _read_by_steps(site: Site, uses: Sequence[JobUse], tolerance: int) -> None:
    left = MOST_STEPS
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while steps := _next_steps(uses)[:left]:
            left -= len(steps)
            answers = pool.map(lambda step: _ask(site, step[0].job, step[1], tolerance), steps)
            for (asker, _), reports in zip(steps, answers):
                for node, report in reports.items():
                    if isinstance(report, str):
                        asker.problems[node] = report
                        continue
                    for use in (use for use in uses if node in use.unread()):
                        use.take(node, report, is_final=use is asker)


def read(
    site: Site, uses: Sequence[JobUse], here: str | None, tolerance: int = 0, in_job: bool = False
) -> None:
    """Fills in `uses`. `here` is this machine's name in Slurm. A caller `in_job` needs no step here."""
    if here:
        _read_here(site, uses, here, tolerance, in_job)
    _read_by_steps(site, uses, tolerance)
    enough = f"one call starts at most {MOST_STEPS} steps; name one job to see its use"
    for use in uses:
        use.problems.update(dict.fromkeys(use.unread(), _why_no_step(use.job) or enough))
