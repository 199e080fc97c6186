"""A sandbox's configuration files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    """A node's GPUs, as slurm.conf and gres.conf spell them. `/dev/nvidia` stands for the stand-ins."""

    gres: str
    lines: tuple[str, ...]

    @classmethod
    def of(cls, gpus: Sequence[tuple[str, int]]) -> Layout:
        """From each GPU's type and shard count: [("a100", 8), ("t4", 2)]."""
        lines = [f"Name=gpu Type={name} File=/dev/nvidia{n}" for n, (name, _) in enumerate(gpus)]
        for n, (name, shards) in enumerate(gpus):
            lines += [f"Name=shard Type={name} Count={shards} File=/dev/nvidia{n}"] if shards else []
        counts = {name: [shards for other, shards in gpus if other == name] for name, _ in gpus}
        gres = [f"gpu:{name}:{len(shards)}" for name, shards in counts.items()]
        totals = {name: sum(shards) for name, shards in counts.items()}
        if all(totals.values()):
            gres += [f"shard:{name}:{total}" for name, total in totals.items()]
        elif any(totals.values()):  # Slurm 24.11 refuses typed shards beside a type of GPU that has none
            gres.append(f"shard:{sum(totals.values())}")
        return cls(",".join(gres), tuple(lines))


TWO_A100 = Layout.of([("a100", 4), ("a100", 4)])
STAND_INS = 64
HARDWARE = "Sockets=4 CoresPerSocket=16 ThreadsPerCore=1 RealMemory=4096"
# What these modes change in slurm.conf. Without PlugStackConfig, slurmd uses the file that it has fetched.
AUTH_SLURM = {"AuthType": "auth/slurm", "CredType": "cred/slurm", "AuthInfo": ""}
CONFIGLESS = {"SlurmctldParameters": "enable_configless", "PlugStackConfig": ""}


def slurm_conf(
    folder: Path, user: str, ports: Sequence[int], nodes: Mapping[str, Layout], changes: Mapping[str, str]
) -> str:
    """`ports` are the controller's, then each node's. `changes` replace or add settings; "" drops one."""
    settings = {
        "ClusterName": "sandbox",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": ports[0],
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": user,
        "SlurmdUser": user,
        "AuthType": "auth/munge",
        "AuthInfo": f"socket={folder}/munge/socket",
        "StateSaveLocation": f"{folder}/spool/controller",
        "SlurmdSpoolDir": f"{folder}/spool/%n",
        "SlurmctldPidFile": f"{folder}/spool/slurmctld.pid",
        "SlurmdPidFile": f"{folder}/spool/%n.pid",
        "SlurmctldLogFile": f"{folder}/log/slurmctld.log",
        "SlurmdLogFile": f"{folder}/log/%n.log",
        "PlugStackConfig": f"{folder}/etc/plugstack.conf",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "GresTypes": "gpu,shard",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "ReturnToService": 2,
        "KillWait": 2,
        "SlurmdParameters": "config_overrides",  # the nodes have CPUs that the machine has not
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
        **changes,
    }
    lines = [f"{key}={value}" for key, value in settings.items() if value != ""]
    for (name, layout), port in zip(nodes.items(), ports[1:]):
        gres = f" Gres={layout.gres}" if layout.gres else ""
        lines.append(f"NodeName={name} NodeHostname={name} NodeAddr=127.0.0.1 Port={port} {HARDWARE}{gres}")
    lines += ["PartitionName=gpu Nodes=ALL Default=YES", "PartitionName=other Nodes=ALL"]
    return "\n".join(lines) + "\n"


def gres_conf(folder: Path, nodes: Mapping[str, Layout]) -> str:
    lines = [f"NodeName={name} {line}\n" for name, layout in nodes.items() for line in layout.lines]
    return "".join(lines).replace("/dev/nvidia", f"{folder}/dev/nvidia")
