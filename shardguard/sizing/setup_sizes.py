"""The memory of each type of GPU in the cluster, for `shardguard setup`."""

from __future__ import annotations

import re
import shlex
import sys
from dataclasses import dataclass, field

from ..errors import SlurmError
from ..plan import MIB
from ..settings import Settings
from ..slurm import command, gres, new_job
from ..slurm.listing import Node
from ..slurm.site import Site
from ..text import plain, quote
from .kinds import request_name

MIG_TYPE = re.compile(r"\d+g\.\d+gb", re.IGNORECASE)
# Without LD_PRELOAD it sees the true card. An old driver has no memory.reserved.
PROBE = (
    'export SHARDGUARD_PLAN=; echo "gpu=$CUDA_VISIBLE_DEVICES"; q="nvidia-smi --format=csv,noheader,nounits '
    '--query-gpu=index,uuid,memory.total"; $q,memory.reserved 2>/dev/null || $q'
)
CARD = re.compile(r"^(\d{1,4}), (\S+), (\d{1,9})(?:, (?:(\d{1,9})|.*))?$", re.MULTILINE)


@dataclass
class Batch:
    """The nodes that have a type of GPU, and are alike in their GRES and partitions. One stands for all."""

    type: str
    is_sharded: bool
    nodes: list[Node] = field(default_factory=list)
    sizes: set[int] = field(default_factory=set)  # in MiB
    origin: str = ""  # of the sizes, or why there are none


def batches(nodes: list[Node]) -> list[Batch]:
    found: dict[tuple[object, ...], Batch] = {}
    for node in nodes:
        gpus = gres.node_shards(node.gres)
        for name in dict.fromkeys(name for name, _ in gpus):
            batch = Batch(name, any(shards for other, shards in gpus if other == name))
            found.setdefault((name, *gpus, *sorted(node.partitions)), batch).nodes.append(node)
    return sorted(found.values(), key=lambda batch: batch.type)


def parse_probe(output: str) -> int:
    """The MiB that CUDA sees of the job's GPU, from 'gpu=1' and lines like '1, GPU-8f6e, 40960, 620'."""
    cards = [
        (index, uuid, int(total) - int(reserved or 0))
        for index, uuid, total, reserved in CARD.findall(output)
    ]
    visible = re.search(r"^gpu=(\S+)", output, re.MULTILINE)
    sizes = {size for *_, size in cards}
    if len(sizes) > 1:
        sizes = {size for *names, size in cards if visible and visible[1] in names}
    if len(sizes) != 1 or min(sizes) <= 0:
        raise SlurmError(f"nvidia-smi gave no size for the job's GPU: {quote(output.strip())}")
    return sizes.pop()


def _probe(batch: Batch, nodes: list[Node], site: Site) -> int:
    timeout = site.timeout
    own = {node.name for node in batch.nodes}
    partitions = batch.nodes[0].partitions
    others = [
        node.name
        for node in nodes
        if node.name not in own
        and f"gpu:{batch.type}" in node.gres
        and set(node.partitions) & set(partitions)
    ]
    # A shard is free sooner than a GPU. sinfo may list a type that a job cannot ask for, or list none.
    typed = f"shard:{batch.type}:" in batch.nodes[0].gres and request_name(site, batch.type) != "shard"
    as_shard = batch.is_sharded and (typed or not batch.type)
    request = ":".join(filter(None, ("shard" if as_shard else "gpu", batch.type, "1")))
    flags = [f"--gres={request}", f"--partition={','.join(partitions)}", "--time=1"]
    flags += [f"--exclude={','.join(others)}"] * bool(others)
    shown = shlex.join(flag if len(flag) < 60 else flag[:56] + "..." for flag in flags)
    print(
        plain(f"shardguard: running a job to find a size: srun {shown} nvidia-smi"),
        file=sys.stderr,
        flush=True,
    )
    flags += ["--job-name=shardguard-setup", *new_job.ONE_TASK, f"--immediate={timeout + 1:.0f}"]
    env = new_job.environment()
    return parse_probe(command.run(2 * timeout + 60, "srun", *flags, "/bin/sh", "-c", PROBE, env=env))


def measure(batch: Batch, site: Site, settings: Settings, nodes: list[Node], may_run_jobs: bool) -> None:
    """From the first that has it: the present line, an inventory on this machine, or a job."""
    if given := settings.gpu_memory.get(batch.type):
        batch.sizes, batch.origin = {given // MIB}, "the present line"
        return
    if MIG_TYPE.search(batch.type):
        batch.origin = "a MIG instance: add its size yourself"
        return
    for node in batch.nodes:
        devices = site.devices(node, settings)
        batch.sizes |= {
            device.memory // MIB for device in devices if device.type == batch.type and device.memory
        }
    if batch.sizes:
        batch.origin = "this machine's inventory"
    elif not may_run_jobs:
        batch.origin = "it takes a job, and --no-jobs was given"
    else:
        try:
            batch.sizes, batch.origin = {_probe(batch, nodes, site)}, "nvidia-smi in a job"
        except SlurmError as error:
            batch.origin = str(error)
