"""The memory of each type of GPU in the cluster, and the layouts of its shards, for `shardguard setup`."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import SlurmError
from ..inventory.device import Device
from ..plan import MIB
from ..settings import Settings
from ..slurm import allocation, command, gres
from ..slurm.listing import Node
from ..slurm.site import Site
from ..text import listed, plain, quote
from . import layouts
from .kinds import MIG_TYPE, request_name

ALIKE = 0.02  # cards of one model differ a little, by their driver and its settings
MOST_PROBED = 32  # nodes of a batch
OVERSTATED = "the present line, and this machine's inventory"
# Without LD_PRELOAD it sees the true card. An old driver has no memory.reserved.
PROBE = (
    'export SHARDGUARD_PLAN=; echo "gpu=$CUDA_VISIBLE_DEVICES"; q="nvidia-smi --format=csv,noheader,nounits '
    '--query-gpu=index,uuid,memory.total"; $q,memory.reserved 2>/dev/null || $q && '
    "{ ls -d /proc/driver/nvidia/capabilities/gpu*/mig/gi* 2>/dev/null || true; }"
)
CARD = re.compile(r"^(\d{1,4}), (\S+), (\d{1,9})(?:, (?:(\d{1,9})|.*))?$", re.MULTILINE)


class Batch(NamedTuple):
    """The nodes that have a type of GPU, and are alike in their GRES and partitions."""

    type: str
    nodes: list[str]
    sizes: set[int]  # in MiB
    origin: str  # of the sizes, or why there are none


def parse_probe(output: str, types: Sequence[str] = ()) -> int:
    """The MiB that CUDA sees of the job's GPU, from 'gpu=1' and lines like '1, GPU-8f6e, 40960, 620'.

    `types` has the type of each of the node's GPUs. They must tell its sizes apart.
    """
    cards = [(*names, int(total) - int(reserved or 0)) for *names, total, reserved in CARD.findall(output)]
    visible = re.search(r"^gpu=(\S+)", output, re.MULTILINE)
    sizes = {size for *_, size in cards}
    if "/mig/gi" in output and not any(map(MIG_TYPE.search, types)):
        raise SlurmError("the node has MIG instances, and no Type= such as 1g.5gb names them")
    if len(set(types)) == 1 and len(types) == len(cards) and max(sizes) > min(sizes) * (1 + ALIKE):
        raise SlurmError("the node's cards differ in size; give each size its own Type=")
    if len(sizes) > 1:
        sizes = {size for *names, size in cards if visible and visible[1] in names}
    if len(sizes) != 1 or min(sizes) <= 0:
        raise SlurmError(f"nvidia-smi gave no size for the job's GPU: {quote(output.strip())}")
    return sizes.pop()


def _probe(site: Site, gpu_type: str, own: list[Node], others: list[Node]) -> set[int]:
    """Runs a job on those of its `own` nodes that are free, and on none of the `others`."""
    node = own[0]
    # A shard is free sooner than a GPU. sinfo may list a type that a job cannot ask for, or list none.
    shard, gpu = (f"{name}:{gpu_type}" if gpu_type else name for name in ("shard", "gpu"))
    as_shard = f"{shard}:" in node.gres and request_name(site, gpu_type) == shard
    flags = [f"--gres={shard if as_shard else gpu}:1", f"--partition={','.join(node.partitions)}", "--time=1"]
    flags.append(f"--nodes=1-{min(len(own), MOST_PROBED)}")
    notice = f"shardguard: running a job to find a size: srun {shlex.join(flags)} nvidia-smi"
    print(plain(notice), file=sys.stderr, flush=True)
    rivals = [one.name for one in others if gpu in one.gres and set(one.partitions) & set(node.partitions)]
    if rivals:
        flags.append(f"--exclude={','.join(rivals)}")
    flags += ["--job-name=shardguard-setup", "--chdir=/", "--label", f"--immediate={site.timeout + 1:.0f}"]
    env = command.outside_job(*command.FOR_NEW_JOB)
    output = command.run(2 * site.timeout + 60, "srun", *flags, "/bin/sh", "-c", PROBE, env=env)
    by_task: dict[str, str] = {}
    for task, _, text in (line.partition(": ") for line in output.splitlines()):
        by_task[task] = f"{by_task.get(task, '')}{text}\n"
    types = [gpu.type for gpu in gres.node_devices(node.gres)]
    return {parse_probe(text, types) for text in by_task.values() or [""]}


def measure(site: Site, settings: Settings, nodes: list[Node], may_run_jobs: bool) -> list[Batch]:
    def sizes(gpu_type: str, own: dict[str, Node]) -> tuple[set[int], str]:
        """From the present line and the inventories on this machine, or else from a job."""
        is_mig = bool(MIG_TYPE.search(gpu_type))
        given = allocation.memory_of(Device(0, mig=is_mig), gpu_type, settings)
        devices = [
            device for name in own if (kept := site.inventory(name, settings)) for device in kept.devices
        ]
        measured = {device.memory // MIB for device in devices if device.type == gpu_type and device.memory}
        if smaller := {size for size in measured if size < given // MIB}:
            return {given // MIB, *smaller}, OVERSTATED
        if given:
            return {given // MIB}, "the present line"
        if measured:
            return measured, "this machine's inventory"
        if is_mig:
            return set(), "a MIG instance: add its size yourself"
        if not may_run_jobs:
            return set(), "it takes a job, and --no-jobs was given"
        others = [node for node in nodes if node.name not in own]
        try:
            return _probe(site, gpu_type, list(own.values()), others), "nvidia-smi in a job"
        except SlurmError as error:
            return set(), str(error)

    alike: dict[tuple[str, object], dict[str, Node]] = {}
    for node in nodes:
        gpus = [(gpu.type, gpu.shards) for gpu in gres.node_devices(node.gres)]
        for gpu_type, _ in gpus:
            alike.setdefault((gpu_type, (*gpus, *sorted(node.partitions))), {})[node.name] = node
    by_type = sorted(alike.items(), key=lambda item: item[0][0])
    return [Batch(gpu_type, list(own), *sizes(gpu_type, own)) for (gpu_type, _), own in by_type]


def shard_layouts(site: Site, settings: Settings, nodes: list[Node], notes: list[str]) -> str:
    """The value of shard_layouts=. A node's inventory overrules every other source."""
    lines = layouts.gres_conf(site.conf)
    found: set[layouts.Layout] = set()
    unknown: dict[object, str] = {}
    for node in (node for node in nodes if "shard:" in node.gres):
        kept = site.inventory(node.name, settings)
        known = layouts.by_type(kept.devices if kept else ())
        found.update(known)
        for layout, most in () if known else layouts.possible(node, lines, settings.shard_layouts):
            unknown.update({layouts.totals(layout): node.name} if most else {})
            found.add(layout)
    if unknown:
        names = listed(sorted(set(unknown.values())), 3)
        notes.append(
            f"No gres.conf here tells how the shards lie on the GPUs of {names}, so --shard-mem "
            "avoids them. Run this where there is one, or add them to shard_layouts=."
        )
    # An unknown node would be taken for another that has the same totals.
    sure = sorted(layout for layout in found if any(layout[1]) and layouts.totals(layout) not in unknown)
    return ",".join(f"{name}:{'+'.join(map(str, counts))}".lstrip(":") for name, counts in sure)
