"""The inventory's file, `STATE_DIR/NODE/inventory`: lines of fields with tabs between them.

    shardguard-inventory  1
    stamp  /etc/slurm/gres.conf  1766635200000000000:312       what it was built from
    gpu  SHARDS  TYPE  FILE  MIG  UUID  MEMORY  VENDOR  PCI    one for each GPU, in Slurm's order
    alike  n[1-8],m3                                           the nodes that have the same GPUs
    end

Launches read it, so it is not JSON, whose module costs as much as the interpreter.
"""

from __future__ import annotations

import posix  # what `os` wraps, without the cost of importing that

from ..sizes import is_count
from .device import Device

HEADER = "shardguard-inventory\t1"
LARGEST = 1 << 20


class Inventory:
    def __init__(self, devices: list[Device], stamps: dict[str, str], alike: str = "") -> None:
        self.devices = devices
        self.stamps = stamps
        self.alike = alike

    def has_shards(self) -> bool:
        return any(device.shards for device in self.devices)

    def is_current(self) -> bool:
        """Whether Slurm's configuration files are as they were when it was built."""
        return all(stamp(path) == then for path, then in self.stamps.items())


def stamp(path: str) -> str:
    try:
        status = posix.stat(path)
    except (OSError, ValueError):
        return "missing"
    return f"{status.st_mtime_ns}:{status.st_size}"


def encode(inventory: Inventory) -> bytes:
    lines = [HEADER, *(f"stamp\t{path}\t{then}" for path, then in inventory.stamps.items())]
    for gpu in inventory.devices:
        fields = (gpu.shards, gpu.type, gpu.file, int(gpu.mig), gpu.uuid, gpu.memory, gpu.vendor, gpu.pci)
        lines.append("\t".join(map(str, ("gpu", *fields))).rstrip("\t"))
    lines += [f"alike\t{inventory.alike}"] if inventory.alike else []
    return "\n".join([*lines, "end\n"]).encode("utf-8", "surrogateescape")


def decode(data: bytes) -> Inventory | None:
    """None for anything but a whole inventory. Unknown lines and further fields are skipped."""
    text = data.decode("utf-8", "surrogateescape")
    if not text.startswith(HEADER + "\n") or not text.endswith("\nend\n") or "\0" in text:
        return None
    inventory = Inventory([], {})
    for kind, *fields in (line.split("\t") for line in text.split("\n")):
        if kind == "stamp" and len(fields) >= 2:
            inventory.stamps[fields[0]] = fields[1]
        elif kind == "alike" and fields:
            inventory.alike = fields[0]
        elif kind == "gpu":
            if len(fields) < 6:
                return None
            shards, gpu_type, file, mig, uuid, memory = fields[:6]
            if not (is_count(shards) and is_count(memory) and f"x{uuid}".replace("-", "").isalnum()):
                return None
            device = Device(int(shards), gpu_type, file, mig == "1", uuid, int(memory), *fields[6:8])
            inventory.devices.append(device)
    return inventory


def load(state_dir: str, node: str, owner: int | None = None) -> Inventory | None:
    """None where it is missing or damaged, or does not belong to `owner`, the user who runs slurmd."""
    try:
        fd = posix.open(f"{state_dir}/{node}/inventory", posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK)
        try:
            return decode(posix.read(fd, LARGEST)) if owner in (None, posix.fstat(fd).st_uid) else None
        finally:
            posix.close(fd)
    except OSError:
        return None


def with_cards(devices: list[Device], known: Inventory | None) -> list[Device]:
    """`devices`, with what `known` has of the cards behind the same device files.

    After a card is partitioned anew, a MIG instance of another type can have the same file.
    """
    by_file = {device.file: device for device in known.devices} if known else {}
    for device in devices:
        card = by_file.get(device.file)
        if card and not (device.mig and device.type != card.type):
            device.vendor, device.pci = device.vendor or card.vendor, device.pci or card.pci
            device.mig, device.uuid, device.memory = card.mig, card.uuid, card.memory
    return devices
