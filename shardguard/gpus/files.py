"""What a device file in gres.conf says of its GPU, without asking a driver."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path

from ..inventory.device import AMD, NVIDIA, OTHER, Device

NVIDIA_MAJOR = 195
PCI_VENDORS = {"0x10de": NVIDIA, "0x1002": AMD}
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def number(path: str, stem: str) -> int | None:
    """N, where the file or the target of that link is called STEM and N: 128 for "renderD"."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stem == "nvidia" and stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) == NVIDIA_MAJOR:
            return os.minor(status.st_rdev)  # whatever it is called
    for name in map(os.path.basename, (os.path.realpath(path), path)):
        if found := re.fullmatch(stem + r"(\d{1,5})", name):
            return int(found[1])
    return None


def drm_owner(path: str) -> tuple[str, str]:
    """The vendor and the PCI address behind /dev/dri/cardN or renderDN. Each is "" where unknown."""
    for stem in ("renderD", "card"):
        if (minor := number(path, stem)) is None:
            continue
        folder = Path(os.path.realpath(f"/sys/class/drm/{stem}{minor}/device"))
        if folder.name.startswith("amdgpu_xcp"):  # a partition of an MI300 is a platform device
            return AMD, ""
        with contextlib.suppress(OSError):
            if PCI_ADDRESS.fullmatch(folder.name):
                return PCI_VENDORS.get((folder / "vendor").read_text().strip(), OTHER), folder.name
    return "", ""


def identify(device: Device) -> Device:
    """Fills in the vendor, which a launch needs before any driver has answered."""
    is_nvidias = device.mig or number(device.file, "nvidia") is not None
    device.vendor, device.pci = (NVIDIA, "") if is_nvidias else drm_owner(device.file)
    return device
