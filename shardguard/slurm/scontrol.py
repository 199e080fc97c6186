"""A job's and a node's GRES from `scontrol`, for an installation that has no compiled bindings."""

from __future__ import annotations

import re

from ..errors import SlurmError
from ..text import quote
from . import hostlist
from .command import run
from .job import Job

TIMEOUT = 10  # seconds

# JobId=7 JobName=train
#    UserId=ada(1000) GroupId=ada(1000) MCS_label=N/A
#    Priority=4294901759 Nice=0 Account=physics QOS=normal
#    Partition=gpu AllocNode:Sid=login:4242
#      Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=shard:a100:1(1/4,0/4)
HEAD = re.compile(r"(?:\A|\n\n)JobId=(\d{1,10}) (?:.*?JobName=(.*))?")
USER = re.compile(r"^ +UserId=(\S*)\((\d{1,10})\) ", re.MULTILINE)
DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)$", re.MULTILINE)


def _field(text: str, line_start: str, key: str) -> str:
    found = re.search(rf"^ +(?={line_start}=)(?:\S+ )*?{key}=(\S*)", text, re.MULTILINE)
    return found[1] if found and found[1] != "(null)" else ""


def parse(output: str) -> dict[int, dict[str, Job]]:
    """The records in `scontrol --details show job`, by job and node."""
    found: dict[int, dict[str, Job]] = {}
    pieces = HEAD.split(output)
    for job_id, name, text in zip(map(int, pieces[1::3]), pieces[2::3], pieces[3::3]):
        if user := USER.search(text):
            account, qos = _field(text, "Priority", "Account"), _field(text, "Priority", "QOS")
            partition = _field(text, "Partition", "Partition")
            for nodes, detail in DETAIL.findall(text):
                job = Job(job_id, int(user[2]), user[1], account, qos, partition, name or "", detail)
                found.setdefault(job_id, {}).update(dict.fromkeys(hostlist.expand(nodes), job))
    return found


def by_node(job_id: int, timeout: float = TIMEOUT) -> list[dict[str, Job]]:
    """The job as it holds each of its nodes, then each other part of a heterogeneous job that it leads."""
    output = run(timeout, "scontrol", "--details", "show", "job", str(job_id))
    records = parse(output)
    if job_id not in records:
        raise SlurmError(f"job {job_id} holds no GPU now: it has no nodes")
    leads = re.search(rf"^JobId={job_id} HetJobId={job_id} ", output, re.MULTILINE)
    return [records[id] for id in (sorted(records) if leads else [job_id])]


def parts(job_id: int, node: str) -> list[Job]:
    """Those of `by_node` that hold the node."""
    if found := [part[node] for part in by_node(job_id) if node in part]:
        return found
    raise SlurmError(f"scontrol does not list job {job_id} on the node {quote(node)}")


def node_gres(node: str) -> str:
    """Such as 'gpu:a100:2(S:0),shard:a100:8(S:0)'; see `gres.node_devices`."""
    return _field(run(TIMEOUT, "scontrol", "--details", "show", "node", node), "Gres", "Gres")


def reservations(names: str, timeout: float) -> tuple[list[str], list[str]]:
    """The nodes of the reservations 'a,b', and the partitions in which a job that names none then runs."""
    shown = "".join(run(timeout, "scontrol", "show", f"reservation={one}") for one in names.split(",") if one)
    nodes, partitions = (re.findall(rf"\s{key}=([^\s(]+)", shown) for key in ("Nodes", "PartitionName"))
    return hostlist.expand(",".join(nodes)), partitions
