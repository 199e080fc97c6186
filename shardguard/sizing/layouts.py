"""How a node's shards lie on its GPUs. Its totals do not say: 10 on two GPUs may be 5 and 5, or 8 and 2."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence

from ..errors import SlurmError
from ..inventory.device import Device
from ..slurm import conf, gres, hostlist
from ..slurm.listing import Node

TYPELESS = re.compile(r"\bshard:\d+[kmg]?([,(]|$)", re.IGNORECASE)
Layout = tuple[str, tuple[int, ...]]  # a type, and the shards of each of a node's GPUs of that type
GresConf = dict[str, list[dict[str, str]]]  # its lines by node, and under "" those that are for every node


def by_type(gpus: Iterable[Device]) -> list[Layout]:
    counts: dict[str, list[int]] = {}
    for gpu in gpus:
        counts.setdefault(gpu.type, []).append(gpu.shards)
    return [(gpu_type, tuple(sorted(own, reverse=True))) for gpu_type, own in counts.items()]


def totals(layout: Layout) -> tuple[str, int, int]:
    """What a node's Gres= shows of it."""
    return layout[0].lower(), len(layout[1]), sum(layout[1])


def possible(node: Node, gres_lines: GresConf, written: Sequence[Layout]) -> list[tuple[Layout, int]]:
    """The node's layouts, each with 0: the controller's, gres.conf's, or those `written` with its totals.

    Failing all three, an even spread is given with the most shards that one of those GPUs can have.
    """
    lines = gres_lines.get("", []) + gres_lines.get(node.name, [])
    even = by_type(gres.node_devices(node.gres))
    if exact := by_type(gres.listed_devices(node.used)) or _configured(even, lines):
        return [(layout, 0) for layout in exact]
    is_pooled = len(even) > 1 and TYPELESS.search(node.gres)  # so even each type's total is unknown
    found = []
    for layout in even:
        _, gpus, shards = totals(layout)
        most = sum(sum(counts) for _, counts in even) if is_pooled else shards if gpus > 1 else 0
        known = [((layout[0], one[1]), 0) for one in written if totals(one) == totals(layout)]
        found += known or [(layout, most)]
    return found


def gres_conf(site: conf.SlurmConf | None) -> GresConf:
    """This machine's. A login node may have none, or lack a file that it includes."""
    found: GresConf = {}
    with contextlib.suppress(SlurmError):
        for line in (dict(conf.pairs(text)) for text in (site and site.lines_of("gres.conf")) or ()):
            for name in hostlist.expand(line["nodename"]) if "nodename" in line else [""]:
                found.setdefault(name, []).append(line)
    return found


def _configured(even: list[Layout], lines: Sequence[dict[str, str]]) -> list[Layout]:
    """By a node's `lines` of gres.conf. Empty where they do not have the totals of its `even` spread."""
    gpus, shards = ([line for line in lines if line.get("name", "").lower() == n] for n in ("gpu", "shard"))
    if not any(line.keys() & {"file", "multiplefiles"} for line in shards):  # Slurm spreads them evenly
        detects = any(line.get("autodetect", "off").lower() != "off" for line in lines)
        return even if gpus or detects else []
    types = {file: line.get("type", "") for line in gpus for file in hostlist.expand(line.get("file", ""))}
    counts: dict[str, list[int]] = {name.lower(): [] for name, _ in even}
    for line in shards:
        files = hostlist.expand(line.get("file", "")) or [""]
        count = line.get("count", "1").upper()
        for file in files if re.fullmatch(r"[0-9]{1,9}[KMG]?", count) else ():
            gpu_type = even[0][0] if len(even) == 1 else types.get(file) or line.get("type", "")
            counts.setdefault(gpu_type.lower(), []).append(gres.parse_count(count) // len(files))
    found = []
    for name, spread in even:
        own = sorted(counts[name.lower()], reverse=True)
        found.append((name, (*own, *[0] * (len(spread) - len(own)))))
    return found if list(map(totals, found)) == list(map(totals, even)) else []
