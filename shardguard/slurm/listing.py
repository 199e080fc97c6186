"""The cluster's nodes and a job's place, from the commands that every login node has."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from ..errors import SlurmError
from ..text import quote
from .command import run
from .scontrol import hostnames


class Node(NamedTuple):
    name: str
    host: str
    gres: str
    partitions: list[str]

    def is_this_host(self) -> bool:
        return self.host in host_names()


def host_names() -> tuple[str, str]:
    """This host's name, in full and without its domain."""
    host = socket.gethostname()
    return host, host.partition(".")[0]


def release(timeout: float, name: str) -> str:
    """'22.05.8' from 'slurm-wlm 22.05.8'."""
    output = run(timeout, name, "-V")
    found = re.search(r"\d+\.\d+\.\d+", output)
    if not found:
        raise SlurmError(f"cannot read Slurm's release from {quote(output)}")
    return found[0]


def nodes(timeout: float, sinfo: str = "sinfo") -> list[Node]:
    """From lines such as 'n1 n1.example gpu gpu:a100:2,shard:a100:8', one for each node and partition."""
    found: dict[str, Node] = {}
    for line in run(timeout, sinfo, "--all", "--noheader", "--Node", "--format=%N %n %R %G").split("\n"):
        if len(fields := line.split(" ", 3)) == 4:
            name, host, partition, gres = fields
            found.setdefault(name, Node(name, host, gres, [])).partitions.append(partition)
    return list(found.values())


def locate(timeout: float, job: str) -> tuple[int, list[str]]:
    """The plain id and the nodes of a running job, which may be named as '123', '123_4' or '123+1'."""
    try:
        output = run(
            timeout, "squeue", "--all", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %i %T %N"
        )
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        output = ""
    rows = [fields for line in output.split("\n") if len(fields := line.split(" ", 3)) == 4]
    if not rows:
        raise SlurmError(f"Slurm does not list job {job}; `squeue --me` shows yours")
    id, _, state, hosts = next((row for row in rows if job in row[:2]), rows[0])
    if state not in ("RUNNING", "SUSPENDED"):
        advice = "; `shardguard fit SIZE` tells what shards give" if state == "PENDING" else ""
        raise SlurmError(f"job {job} holds no GPU now: it is {state.lower()}{advice}")
    return int(id), hostnames(hosts, timeout)
