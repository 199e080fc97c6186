"""AMD's cards and their partitions, from the files of the kernel's compute driver, KFD. It needs no ROCm.

topology/nodes/N/gpu_id                     0 for a CPU
topology/nodes/N/properties                 lines such as "drm_render_minor 128"
topology/nodes/N/mem_banks/M/properties     "heap_type 1", "size_in_bytes 68702699520"
proc/PID/vram_GPUID                         bytes; there is one for each GPU that the process may open
"""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path

from ..inventory.device import AMD
from . import files
from .card import Card, NoDriver, Reading

VENDOR, LIBRARY, SOURCE = AMD, "amdgpu", "amdgpu"
KFD = Path("/sys/class/kfd/kfd")
VRAM_HEAPS = (1, 2)  # HSA_MEM_HEAP_TYPE_FB_PUBLIC and FB_PRIVATE
UNDERFLOWN = 1 << 63  # the counter is unsigned


def layout() -> object:
    """Changes when the driver loads, and when a card is partitioned."""
    with contextlib.suppress(OSError):
        return (KFD / "topology/generation_id").read_text()
    return None


def _numbered(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if path.name.isdigit()), key=lambda path: int(path.name))


def _properties(folder: Path) -> dict[str, int]:
    lines = map(str.split, (folder / "properties").read_text().splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) == 2 and line[1].isdigit()}


def _memory(node: Path, minor: int) -> int:
    """The banks are what ROCm reports as the total. For a partition, the DRM file has the whole card's."""
    with contextlib.suppress(OSError):
        banks = map(_properties, _numbered(node / "mem_banks"))
        if size := sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in VRAM_HEAPS):
            return size
    with contextlib.suppress(OSError, ValueError):
        return int(Path(f"/sys/class/drm/renderD{minor}/device/mem_info_vram_total").read_text())
    return 0


def _card(node: Path) -> Card:
    """The UUID is spelt as ROCR_VISIBLE_DEVICES takes it. Many cards have none."""
    properties = _properties(node)
    minor, unique_id = properties["drm_render_minor"], properties.get("unique_id")
    pci = files.drm_owner(f"/dev/dri/renderD{minor}")[1]
    uuid = f"GPU-{unique_id:016x}" if unique_id else ""
    return Card(AMD, uuid, minor, _memory(node, minor), pci, stem="renderD")


def _add_processes(cards: dict[int, Card]) -> None:
    """`cards` is by gpu_id. A process that holds nothing on a card is not on it."""
    held: dict[str, dict[int, int | None]] = {f"vram_{gpu_id}": {} for gpu_id in cards}
    counted = []  # for each process, whether the kernel counts its memory
    for folder in _numbered(KFD / "proc"):
        try:
            names = os.listdir(folder)
            counted.append(any(name.startswith("vram_") for name in names))
            for name in held.keys() & names:
                if size := int((folder / name).read_text() or 0):
                    held[name][int(folder.name)] = size if size < UNDERFLOWN else None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESRCH, errno.ENODEV):  # the process has ended
                raise
    for gpu_id, card in cards.items():
        if counted and not any(counted):
            card.problem = "this kernel does not count each process's memory"
        else:
            card.processes = held[f"vram_{gpu_id}"]


def read(reading: Reading, with_processes: bool) -> None:
    """Adds this vendor's cards, in ROCm's order."""
    if not KFD.exists():
        raise NoDriver(f"amdgpu's compute driver is not loaded: there is no {KFD}")
    cards: dict[int, Card] = {}
    for node in _numbered(KFD / "topology/nodes"):
        try:
            if gpu_id := int((node / "gpu_id").read_text()):
                cards[gpu_id] = _card(node)
        except PermissionError:
            pass  # a device cgroup hides it
        except (OSError, ValueError, KeyError) as error:
            reading.problems.append(f"amdgpu cannot read its node {node.name}: {error!r}")
            reading.worth_retrying = True
    uuids = [card.uuid for card in cards.values()]
    for card in cards.values():
        card.uuid = card.uuid if uuids.count(card.uuid) == 1 else ""  # partitions may have their card's
    reading.cards += cards.values()
    try:
        if with_processes:
            _add_processes(cards)
    except (OSError, ValueError) as error:
        for card in cards.values():
            card.problem = f"amdgpu cannot list its processes: {error}"
