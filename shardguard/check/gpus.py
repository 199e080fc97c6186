"""The part of `check` that asks the cluster: do the settings fit it, and what is a shard worth?"""

from __future__ import annotations

import os
import pwd
from dataclasses import dataclass
from pathlib import Path

from ..errors import ShardguardError
from ..gpus.card import why_unmonitored, with_card
from ..gpus.reader import CardReader
from ..inventory.device import Device
from ..inventory.inventory import Inventory
from ..layers.apply import suited
from ..plan import MIB, Plan
from ..settings import Settings
from ..sizes import describe
from ..sizing.kinds import kinds
from ..slurm import allocation, gres, listing
from ..slurm.site import Site
from ..state.job_state import is_protected
from ..text import quote
from . import agent, order
from .findings import WARNING, Findings

CONTEXT = Settings().headroom  # about what a CUDA context takes
UNKNOWN = (
    "so each GPU's memory, its own shard count and whether it can be monitored are unknown, "
    "and the table has only Slurm's totals; restart slurmd with the plugin enabled"
)
SIZE_SLACK = 0.1  # a card has less than its name says: a T4, 15 of its "16G"


@dataclass(frozen=True)
class OneShard:
    """What one shard of a GPU gives."""

    index: int | None  # None for a kind of GPU that is seen from a login node
    type: str
    memory_bytes: int | None
    shards: int
    shard_bytes: int | None
    cap_bytes: int | None
    fraction: float
    monitored: bool | None


def _one_shard(
    index: int | None, name: str, memory: int, shards: int, settings: Settings, monitored: bool | None = None
) -> OneShard:
    plan = Plan.of_shards(memory, shards, 1, settings.headroom)
    cap, budget = plan.smallest_cap(), plan.gpus[0].job_budget
    size, fraction = (cap.size, cap.fraction) if shards > 1 else (None, 1.0)
    return OneShard(index, name, memory or None, shards, budget or None, size, fraction, monitored)


def _names(site: Site, settings: Settings, nodes: list[listing.Node], findings: Findings) -> None:
    """A misspelt name is valid, and silently has no effect."""
    for user in settings.exempt_users:
        try:
            _ = user.isdigit() or pwd.getpwnam(user)
        except (KeyError, ValueError):
            findings.warn("settings", f"exempt_users= names {quote(user)}, who is no user here")
    partitions = {name for node in nodes for name in node.partitions}
    partitions.update(site.conf.every("PartitionName") if site.conf else ())  # the empty and the private too
    types = {gpu.type.lower() for node in nodes for gpu in gres.node_devices(node.gres)}
    for key, given, known in (
        ("partitions", settings.partitions, partitions),
        ("exempt_partitions", settings.exempt_partitions, partitions),
        ("gpu_memory", tuple(settings.gpu_memory.types), types),
        ("shards_per_gpu", tuple(settings.shards_per_gpu.types), types),
    ):
        for name in [name for name in given if nodes and name not in known]:
            choices = ", ".join(sorted(filter(None, known))) or "none"
            unlisted = f"{key}= names {quote(name)}, which Slurm does not list"
            report = findings.fault if known is partitions else findings.warn
            report("settings", f"{unlisted}; it has {choices}")


def _state(site: Site, settings: Settings, node: str, kept: Inventory | None, findings: Findings) -> None:
    for folder in map(Path, (settings.state_dir, f"{settings.state_dir}/{node}")):
        if folder.exists() and not is_protected(folder.stat(), site.daemon_uid):
            raise ShardguardError(f"users can write to {folder}, so it is not used; give it to root, 755")
    if not kept:
        findings.warn("inventory", f"{settings.state_dir} has none for the node {quote(node)}, {UNKNOWN}")
    elif kept.has_shards() and not kept.is_current():  # without shards, no agent renews it
        findings.warn("inventory", "it is older than Slurm's configuration; if that lasts, restart slurmd")
    else:
        findings.ok("inventory", f"{node} has {len(kept.devices)} GPU{'s' * (len(kept.devices) != 1)}")


def _uncountable(settings: Settings, devices: list[Device], findings: Findings) -> None:
    indices = [str(index) for index, gpu in enumerate(devices) if gpu.shards and not gpu.is_countable]
    which = f"GPU {','.join(indices)} is not run by NVIDIA's Linux driver"
    kept = ", ".join(suited(settings.layers, [False]))
    if indices and not kept:
        findings.warn("layers", f"{which}, so nothing is capped there; add env,python to layers=")
    elif indices:
        effect = "each process of a known framework has its cap, and `watch` finds the rest"
        findings.ok("layers", f"{which}, so only {kept} can hold there: {effect}")


def _on_node(site: Site, settings: Settings, devices: list[Device], findings: Findings) -> list[OneShard]:
    _uncountable(settings, devices, findings)
    reading = None
    if any(device.shards for device in devices):
        with findings.about("monitor", WARNING):
            reading = CardReader(site.timeout).read(devices)
            for failure in reading.failures.values():
                findings.warn("monitor", failure)
    if reading and site.conf:
        with findings.about("gpus", WARNING):
            order.examine(site.conf, devices, reading, findings)
    found = []
    for index, device in enumerate(devices):
        if not device.shards:
            continue
        gpu = allocation.held_gpu(index, None, devices, settings)
        card = reading.card_of(device) if reading else None
        is_monitored = bool(card and card.processes is not None and None not in card.processes.values())
        found.append(_one_shard(index, gpu.type, gpu.memory, gpu.total, settings, is_monitored))
        if reading and not is_monitored:
            cause = why_unmonitored(device, reading) or "the driver does not give its processes' memory"
            findings.warn("monitor", f"cannot monitor GPU {index}: {cause}")
        if card and card.shares_memory:
            cause = f"GPU {index} shares its memory with another compute instance, so their budgets overlap"
            findings.warn("gpus", f"{cause}; give each MIG GPU instance one compute instance")
        real = with_card(device, card).memory
        given = allocation.memory_of(Device(0, mig=device.mig), gpu.type, settings)  # by the line alone
        if real and given and not (1 - SIZE_SLACK) * real <= given <= real + MIB:  # nvidia-smi rounds
            sizes = f"GPU {index} has {describe(real)}, but gpu_memory= says {describe(given)}"
            effect = "--shard-mem can give less than was asked" if given > real else "jobs get too little"
            report = findings.fault if given > (1 + SIZE_SLACK) * real else findings.warn
            report("gpus", f"{sizes}, so {effect}; write {real // MIB}M for its type")
    return found


def _judge(gpus: list[OneShard], settings: Settings, findings: Findings) -> None:
    alike: dict[tuple[str, int | None, int], list[OneShard]] = {}
    for gpu in gpus:
        alike.setdefault((gpu.type, gpu.memory_bytes, gpu.shards), []).append(gpu)
    for (name, memory, shards), group in alike.items():
        indices = ",".join(str(gpu.index) for gpu in group)
        which = f"the type {quote(name)}" if group[0].index is None else f"GPU {indices}"
        context = max(settings.headroom, CONTEXT)
        if not memory:
            effect = "`fit` cannot answer" if group[0].index is None else "its caps leave no headroom"
            findings.warn("gpus", f"cannot size {which}, so {effect}; set gpu_memory=")
        elif shards > 1 and (group[0].shard_bytes or 0) < 2 * context:
            least = min(-(-2 * context * shards // memory), shards)
            cause = f"one shard of {which} is too small for a CUDA context of {describe(context)} and a cap"
            remedy = f"have jobs ask for at least {least} shards"
            findings.warn("gpus", f"{cause}, so a job can overrun within its cap; {remedy}")


def examine(site: Site, settings: Settings, given: str | None, findings: Findings) -> list[OneShard]:
    nodes: list[listing.Node] = []
    with findings.about("controller", WARNING):
        nodes = site.nodes()
    _names(site, settings, nodes, findings)
    node = site.find_node(given, settings, ask=bool(nodes))
    if node and nodes:
        with findings.about("controller"):
            if given and given not in [listed.name for listed in nodes]:
                raise ShardguardError(f"Slurm has no node {quote(given)} in a partition; correct --node")
            if os.path.isfile(site.plugin()):
                site.controller(node).ping()
                findings.ok("controller", "it answers through the plugin's bindings")
    gpus = []
    with findings.about("gpus"):
        kept = site.inventory(node, settings) if node else None
        if node:
            with findings.about("inventory"):
                _state(site, settings, node, kept, findings)
        if node and kept:
            agent.examine(site, settings, node, findings)
            gpus = _on_node(site, settings, kept.devices, findings)
        else:
            found = kinds(site, settings, [listed for listed in nodes if node in (None, listed.name)])
            gpus = [_one_shard(None, kind.type, kind.memory, kind.shards, settings) for kind in found]
        if not gpus and (kept or nodes):
            findings.warn("gpus", f"{node or 'the cluster'} has no shards, so there is nothing to cap")
    _judge(gpus, settings, findings)
    return gpus
