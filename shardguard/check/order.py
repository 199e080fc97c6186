"""Whether a job that obeys CUDA_VISIBLE_DEVICES lands on the card whose shards it holds.

Slurm writes its own index there, and CUDA reads that in another order: the fastest model first, and then by
PCI address, which is NVML's order. ROCm reads it in the order of the kernel's topology.
A device cgroup hides the other cards, so that the order does not matter.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ..gpus.card import Reading
from ..inventory.device import AMD, Device
from ..slurm.conf import SlurmConf
from .findings import Findings

CONSTRAINED = re.compile(r"\bConstrainDevices\s*=\s*\"?(yes|true|up|1)\b", re.IGNORECASE)
EFFECT = "so a job can land on a card of which it holds no shard"
REMEDY = "set ConstrainDevices=yes in cgroup.conf, with task/cgroup in TaskPlugin"
SAME_MODEL = 0.05  # two cards of one model differ a little in memory, as with ECC on and off


def _order_matters(conf: SlurmConf) -> bool:
    if "env_uuid" in "".join(conf.lines_of("gres.conf") or ()).lower():  # from Slurm 26.05
        return False
    cgroup_conf = "\n".join(conf.lines_of("cgroup.conf") or ())
    return not ("cgroup" in conf.get("TaskPlugin") and CONSTRAINED.search(cgroup_conf))


def examine(conf: SlurmConf, devices: Sequence[Device], reading: Reading, findings: Findings) -> None:
    # Where a card is unreadable or in MIG mode, NVML's list does not give the others' places.
    if reading.problems or any(card.mig for card in reading.cards) or not _order_matters(conf):
        return
    vendors = {card.vendor for card in reading.cards}
    runtime = "ROCm" if vendors == {AMD} else "CUDA" if AMD not in vendors else "CUDA or ROCm"
    moved = []
    for index, device in enumerate(devices):
        if device.shards and (card := reading.card_of(device)):
            place = [other for other in reading.cards if other.vendor == card.vendor].index(card)
            if place != index:
                moved.append(f"its GPU {index} is {runtime}'s {place}")
    sizes = [card.memory for card in reading.cards]
    has_two_sizes = min(sizes, default=0) < (1 - SAME_MODEL) * max(sizes, default=0)
    is_mixed = len(sizes) > 1 and (has_two_sizes or len({device.type for device in devices}) > 1)
    if moved:
        cause = f"Slurm numbers the cards in another order than {runtime} ({', '.join(moved)})"
        hint = "Slurm follows gres.conf, but keeps the GPUs of one type together"
        findings.warn("gpus", f"{cause}, {EFFECT}; {REMEDY}. {hint}")
    elif is_mixed and AMD not in vendors and os.getenv("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        cause = "the node has several models, and CUDA numbers the fastest first"
        findings.warn("gpus", f"{cause}, {EFFECT}; {REMEDY}, or give every job CUDA_DEVICE_ORDER=PCI_BUS_ID")
