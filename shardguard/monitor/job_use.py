"""What running jobs use of their GPUs now, from any machine of the cluster.

Only a job's node can read its GPUs. For another node, a short step of the job runs `status --json` there.
So Slurm decides who may look, and no node has to listen.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..errors import ShardguardError
from ..slurm import overlap
from ..slurm.listing import Listed
from ..slurm.owners import Owners
from ..slurm.site import Site
from ..text import quote
from .poll import Poller

MOST_STEPS = 8  # each costs a few of the 30 requests that Slurm's rate limit gives a user
AT_ONCE = 4
OF_JOB = ("shards", "used_bytes", "budget_bytes", "over", "policy", "pids", "busy_fraction")

Report = Mapping[str, Any]  # a node's `status --json`, which may be {"error": ...}; or a part of it


class JobUse:
    def __init__(self, job: Listed, nodes: list[str]) -> None:
        self.job, self.nodes = job, nodes
        self.name: str | None = None
        self.gpus: dict[str, list[Report]] = {}  # by node, once that has been read
        self.problems: dict[str, str] = {}  # by node: why some use there is unknown

    def unread(self) -> list[str]:
        return [node for node in self.nodes if node not in self.gpus and node not in self.problems]

    def found_in(self, report: Report) -> list[tuple[Report, Report]]:
        """Each GPU that the job is on, with the job's entry there."""
        gpus = report.get("gpus", ())
        return [(gpu, job) for gpu in gpus for job in gpu["jobs"] if job["id"] == self.job.id]

    def take(self, node: str, report: Report, is_final: bool) -> None:
        """Another job's step may not see this job's GPUs, so such a report counts only if it is complete."""
        own = self.found_in(report)
        unknown = [gpu["problem"] for gpu, job in own if job["used_bytes"] is None]
        if (unknown or not own) and not is_final:
            return
        self.gpus[node] = []
        for gpu, job in own:
            self.name = job["name"]
            of_gpu = {key: gpu[key] for key in ("index", "uuid", "type")}
            of_job = {key: job.get(key) for key in OF_JOB}  # a node of release 0.2.0 tells no busy_fraction
            self.gpus[node].append({"node": node, **of_gpu, "shards_per_gpu": gpu["shards"], **of_job})
        causes = [*filter(None, [report.get("error"), *report.get("problems", {}).values(), *unknown])]
        if unknown or (causes and not own):
            self.problems[node] = causes[0] if causes else "NVML does not say what its processes hold"

    def why_no_step(self) -> str:
        if self.job.uid != os.getuid():
            return "only the job's owner can read its use from another machine; run this on its node"
        is_suspended = self.job.state == "SUSPENDED"
        return "Slurm starts no step in a suspended job; run this on its node" if is_suspended else ""

    def as_json(self) -> dict[str, object]:
        listed = {key: getattr(self.job, key) for key in ("id", "label", "uid", "state")}
        gpus = [gpu for node in self.nodes for gpu in self.gpus.get(node, ())]
        return {**listed, "name": self.name, "nodes": self.nodes, "gpus": gpus, "problems": self.problems}


def _read_here(site: Site, uses: Sequence[JobUse], node: str, tolerance: int, in_job: bool) -> None:
    """In a job, a device cgroup may hide the other jobs' GPUs. PrivateData may hide other users' jobs."""
    owner = Owners(site.daemon_uid).of([os.getpid()]).get(os.getpid())
    try:
        report = Poller(site, node, tolerance).poll(renew=False).as_json()
    except ShardguardError as error:
        report = {"error": str(error)}
    for use in uses:
        sees_its_gpus = in_job or not owner or owner.job_id == use.job.id
        is_final = sees_its_gpus if use.job.uid == os.getuid() else bool(use.found_in(report))
        use.take(node, report, is_final or "error" in report)


def _parse(output: str) -> Any:
    """Its standard error may come before the JSON."""
    try:
        return json.JSONDecoder().raw_decode(output, output.index('{  "'))[0]
    except ValueError:
        return {"error": f"`shardguard status` failed there: {quote(output)}"}


def _ask(site: Site, use: JobUse, tolerance: int) -> dict[str, Report]:
    flags = ["--json", f"--timeout={site.timeout:f}", f"--tolerance={tolerance >> 10}K"]
    try:
        command = [str(site.installation().command), "status", *flags]
        outputs = overlap.outputs(use.job, use.unread(), command, site.timeout)
    except ShardguardError as error:
        return {node: {"error": str(error)} for node in use.unread()}
    return {node: _parse(outputs.get(node, "")) for node in use.unread()}


def _next_to_ask(uses: Sequence[JobUse]) -> list[JobUse]:
    """At most one step on each node, since its report may serve the other jobs there."""
    chosen, taken = [], set[str]()
    for use in uses:
        if use.unread() and taken.isdisjoint(use.unread()) and not use.why_no_step():
            chosen.append(use)
            taken.update(use.unread())
    return chosen


def read(site: Site, uses: Sequence[JobUse], tolerance: int = 0, in_job: bool = False) -> None:
    """Fills in `uses`. A caller `in_job` needs no step on its own node."""
    here = site.find_node(None, site.settings(), ask=False)
    if here and (local := [use for use in uses if here in use.nodes]):
        _read_here(site, local, here, tolerance, in_job)
    steps_left = MOST_STEPS
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while askers := _next_to_ask(uses)[:steps_left]:
            steps_left -= len(askers)
            answers = list(pool.map(lambda use: _ask(site, use, tolerance), askers))
            for asker, reports in zip(askers, answers):
                for use in uses:
                    for node in reports.keys() & use.unread():
                        use.take(node, reports[node], is_final=use is asker)
    enough = f"one call starts at most {MOST_STEPS} steps; name one job to see its use"
    for use in uses:
        use.problems.update(dict.fromkeys(use.unread(), use.why_no_step() or enough))
