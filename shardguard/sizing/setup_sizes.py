"""The memory of each type of GPU in the cluster, for `shardguard setup`."""

from __future__ import annotations

import re
import shlex
import sys
from typing import NamedTuple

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


class Batch(NamedTuple):
    """The nodes that have a type of GPU, and are alike in their GRES and partitions. One stands for all."""

    type: str
    nodes: list[str]
    sizes: set[int]  # in MiB
    origin: str  # of the sizes, or why there are none


def parse_probe(output: str) -> int:
    """The MiB that CUDA sees of the job's GPU, from 'gpu=1' and lines like '1, GPU-8f6e, 40960, 620'."""
    cards = [(*names, int(total) - int(reserved or 0)) for *names, total, reserved in CARD.findall(output)]
    visible = re.search(r"^gpu=(\S+)", output, re.MULTILINE)
    sizes = {size for *_, size in cards}
    if len(sizes) > 1:
        sizes = {size for *names, size in cards if visible and visible[1] in names}
    if len(sizes) != 1 or min(sizes) <= 0:
        raise SlurmError(f"nvidia-smi gave no size for the job's GPU: {quote(output.strip())}")
    return sizes.pop()


def _probe(site: Site, gpu_type: str, node: Node, others: list[Node]) -> int:
    """Runs a job on a node like `node`, and on none of the `others`."""
    # A shard is free sooner than a GPU. sinfo may list a type that a job cannot ask for, or list none.
    shard, gpu = (f"{name}:{gpu_type}" if gpu_type else name for name in ("shard", "gpu"))
    as_shard = f"{shard}:" in node.gres and request_name(site, gpu_type) == shard
    flags = [f"--gres={shard if as_shard else gpu}:1", f"--partition={','.join(node.partitions)}", "--time=1"]
    notice = f"shardguard: running a job to find a size: srun {shlex.join(flags)} nvidia-smi"
    print(plain(notice), file=sys.stderr, flush=True)
    rivals = [one.name for one in others if gpu in one.gres and set(one.partitions) & set(node.partitions)]
    if rivals:
        flags.append(f"--exclude={','.join(rivals)}")
    flags += ["--job-name=shardguard-setup", *new_job.ONE_TASK, f"--immediate={site.timeout + 1:.0f}"]
    env = new_job.environment()
    return parse_probe(command.run(2 * site.timeout + 60, "srun", *flags, "/bin/sh", "-c", PROBE, env=env))


def measure(site: Site, settings: Settings, nodes: list[Node], may_run_jobs: bool) -> list[Batch]:
    def sizes(gpu_type: str, own: dict[str, Node]) -> tuple[set[int], str]:
        """From the first that has them: the present line, an inventory on this machine, or a job."""
        if given := settings.gpu_memory.get(gpu_type):
            return {given // MIB}, "the present line"
        if MIG_TYPE.search(gpu_type):
            return set(), "a MIG instance: add its size yourself"
        devices = [device for node in own.values() for device in site.devices(node, settings)]
        if kept := {device.memory // MIB for device in devices if device.type == gpu_type and device.memory}:
            return kept, "this machine's inventory"
        if not may_run_jobs:
            return set(), "it takes a job, and --no-jobs was given"
        others = [node for node in nodes if node.name not in own]
        try:
            return {_probe(site, gpu_type, next(iter(own.values())), others)}, "nvidia-smi in a job"
        except SlurmError as error:
            return set(), str(error)

    alike: dict[tuple[str, object], dict[str, Node]] = {}
    for node in nodes:
        gpus = gres.node_shards(node.gres)
        for gpu_type, _ in gpus:
            alike.setdefault((gpu_type, (*gpus, *sorted(node.partitions))), {})[node.name] = node
    by_type = sorted(alike.items(), key=lambda item: item[0][0])
    return [Batch(gpu_type, list(own), *sizes(gpu_type, own)) for (gpu_type, _), own in by_type]
