"""A job's and a node's GRES from `scontrol`, for an installation that has no compiled bindings."""

from __future__ import annotations

import re
from collections.abc import Iterator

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
RECORD = re.compile(r"(?:\A|\n\n)JobId=(\d{1,10}) (?:.*?JobName=(.*))?")
USER = re.compile(r"^ +UserId=(\S*)\((\d{1,10})\) ", re.MULTILINE)
DETAIL = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)$", re.MULTILINE)


def _show(*what: str) -> str:
    return run(TIMEOUT, "scontrol", "--details", "show", *what)


def _field(text: str, line_start: str, key: str) -> str:
    found = re.search(rf"^ +(?={line_start}=)(?:\S+ )*?{key}=(\S*)", text, re.MULTILINE)
    return found[1] if found and found[1] != "(null)" else ""


def _records(output: str) -> Iterator[list[tuple[str, Job]]]:
    """For each job in `scontrol --details show job`: its lists of like nodes, each with the job there."""
    heads = list(RECORD.finditer(output))
    for head, end in zip(heads, [*(head.start() for head in heads[1:]), len(output)]):
        text = output[head.end() : end]
        if user := USER.search(text):
            account, qos = _field(text, "Priority", "Account"), _field(text, "Priority", "QOS")
            partition = _field(text, "Partition", "Partition")
            facts = int(head[1]), int(user[2]), user[1], account, qos, partition, head[2] or ""
            yield [(nodes, Job(*facts, detail)) for nodes, detail in DETAIL.findall(text)]


def parse_jobs(output: str, node: str) -> list[Job]:
    """The records in `scontrol --details show job` that hold `node`."""
    found = (
        next((job for nodes, job in held if node in hostlist.expand(nodes)), None)
        for held in _records(output)
    )
    return [job for job in found if job]


def _leads(output: str, job_id: int) -> bool:
    return bool(re.search(rf"^JobId={job_id} HetJobId={job_id} ", output, re.MULTILINE))


def by_node(job_id: int, timeout: float = TIMEOUT) -> list[dict[str, Job]]:
    """The job as it holds each of its nodes, then each other part of a heterogeneous job that it leads."""
    output = run(timeout, "scontrol", "--details", "show", "job", str(job_id))
    leads = _leads(output, job_id)
    records = {held[0][1].id: held for held in _records(output) if held}
    if job_id not in records:
        raise SlurmError(f"job {job_id} holds no GPU now: it has no nodes")
    return [
        {node: job for nodes, job in records[id] for node in hostlist.expand(nodes)}
        for id in (sorted(records) if leads else [job_id])
    ]


def parts(job_id: int, node: str) -> list[Job]:
    """The job as it holds `node`, then the other parts there of a heterogeneous job that it leads."""
    output = _show("job", str(job_id))
    leads = _leads(output, job_id)
    found = [job for job in parse_jobs(output, node) if job.id == job_id or leads]
    if not found:
        raise SlurmError(f"scontrol does not list job {job_id} on the node {quote(node)}")
    return sorted(found, key=lambda job: job.id != job_id)


def job(job_id: int, node: str) -> Job:
    return parts(job_id, node)[0]


def node_gres(node: str) -> str:
    """Such as 'gpu:a100:2(S:0),shard:a100:8(S:0)'; see `gres.node_shards`."""
    return _field(_show("node", node), "Gres", "Gres")
