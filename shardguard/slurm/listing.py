"""The cluster's nodes and a job's place, from the commands that every login node has."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

from ..errors import SlurmError
from ..sizes import is_count
from ..text import quote
from . import hostlist
from .command import run

HOLDING = ("RUNNING", "SUSPENDED")  # the states in which a job has its GPUs
WAITING = ("PENDING", "CONFIGURING")


class JobEnded(SlurmError):
    """Or the controller does not list it."""


class Node(NamedTuple):
    name: str
    gres: str
    partitions: list[str]
    used: str = ""  # its GresUsed
    features: str = ""


def host_names() -> tuple[str, str]:
    """This host's name, in full and without its domain."""
    host = socket.gethostname()
    return host, host.partition(".")[0]


def nodes_on_this_host(timeout: float, scontrol: str = "scontrol") -> list[str]:
    text, own = run(timeout, scontrol, "--all", "--oneliner", "show", "nodes"), host_names()
    hosts = re.findall(r"^NodeName=(\S+) .*?NodeHostName=(\S+)", text, re.MULTILINE)
    return [name for name, host in hosts if host in own]


def release(timeout: float, name: str) -> str:
    """'22.05.8' from 'slurm-wlm 22.05.8'."""
    output = run(timeout, name, "-V")
    if found := re.search(r"\d+\.\d+\.\d+", output):
        return found[0]
    raise SlurmError(f"cannot read Slurm's release from {quote(output)}")


def parse_nodes(text: str) -> list[Node]:
    """From sinfo, with a line for each partition; or from spank/private.c, with one for each node:

    n[1-4] gpu* gpu:a100:2,shard:a100:8 gpu:a100:0(IDX:N/A),shard:a100:1(1/4,0/4) ib,large
    """
    found: dict[str, Node] = {}
    for line in text.split("\n"):
        if len(fields := line.split(" ", 4)) == 5:
            names, partitions, gres, used, features = fields
            for name in hostlist.expand(names) if "[" in names else names.split(","):
                node = found.setdefault(name, Node(name, gres, [], used, features.strip()))
                node.partitions.extend(partitions.rstrip("*").split(","))
    return list(found.values())


def nodes_and_default(timeout: float) -> tuple[list[Node], str]:
    """The nodes, and the default partition. With --Node, sinfo's time is quadratic in the nodes."""
    form = "--Format=NodeList: ,Partition: ,Gres: ,GresUsed: ,Features: "
    text = run(timeout, "sinfo", "--all", "--noheader", form)
    default = re.search(r"^\S+ (\S+)\* ", text, re.MULTILINE)
    return parse_nodes(text), default[1] if default else ""


class Listed(NamedTuple):
    """A job, an element of an array, or a part of a heterogeneous job."""

    id: int
    label: str  # as squeue prints it: '123', '123_4' or '123+1'
    state: str
    uid: int
    hosts: str  # 'n[1-2]'
    asked: str = ""  # its GRES, such as 'gres/shard:a100:2'


def _jobs(timeout: float, *selection: str) -> list[Listed]:
    """From lines such as '9|7_2|RUNNING|1000|n1|N/A|gres/shard:1|N/A|N/A|'."""
    fields = ["JobID", "JobArrayID", "State", "UserID", "NodeList"]
    fields += [f"tres-per-{unit}" for unit in ("job", "node", "socket", "task")]
    form = ",".join(f"{field}:|" for field in fields)
    output = run(timeout, "squeue", "--all", "--noheader", *selection, f"--Format={form}")
    rows = (row for line in output.split("\n") if len(row := line.split("|", 5)) == 6)
    return [
        Listed(int(id), label, state, int(uid), hosts, asked)
        for id, label, state, uid, hosts, asked in rows
        if is_count(id) and is_count(uid)
    ]


def _named(timeout: float, job: str) -> list[Listed]:
    try:
        found = _jobs(timeout, "--states=all", f"--jobs={job}")
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        found = []
    return [one for one in found if one.label == job or "+" not in job]  # squeue lists the other parts too


def just_ended(timeout: float, job: str) -> list[Listed]:
    """Its elements or parts, if all have ended. The controller forgets them after MinJobAge."""
    found = _named(timeout, job)
    return [] if any(one.state in (*HOLDING, *WAITING) for one in found) else found


def running(timeout: float, job: str) -> list[Listed]:
    """Each element or part that holds its nodes, of a job that is named as '123', '123_4' or '123+1'."""
    if not (found := _named(timeout, job)):
        raise JobEnded(f"Slurm does not list job {job}; `squeue --me` shows yours")
    if holding := [one for one in found if one.state in HOLDING]:
        return holding
    advice = "; `shardguard fit SIZE` tells what shards give" if found[0].state == "PENDING" else ""
    error = SlurmError if found[0].state in WAITING else JobEnded
    raise error(f"job {job} holds no GPU now: it is {found[0].state.lower()}{advice}")


def running_of(timeout: float, uid: int) -> list[Listed]:
    """The same for all of a user's jobs. The controller sends only that user's."""
    return _jobs(timeout, f"--user={uid}", f"--states={','.join(HOLDING)}")
