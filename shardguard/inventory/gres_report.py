"""The GPUs and their shard counts in the output of `slurmd -G`."""

from __future__ import annotations

import re

from ..errors import SlurmError
from ..slurm import gres, hostlist
from ..text import quote
from .device import Device

# Gres Name=gpu Type=a100 Count=2 Index=0 ID=7696487 File=/dev/nvidia[0-1] Cores=0-15
# Gres Name=gpu Type=1g.5gb Count=1 Index=22 ID=7696487 File=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[21-22]
# Gres Name=shard Type=a100 Count=4 Index=2 ID=3518875764 File=/dev/nvidia2 Links=(null) Flags=HAS_FILE
LINE = re.compile(r"Gres Name=(gpu|shard) Type=(\S*) Count=(\d{1,18}) (?:Index=\S+ )?ID=\d+(?: File=(\S+))?")
OWN_FILES = ("nvidia-cap", "nvidia", "renderD")


def _files(text: str) -> tuple[str, ...]:
    """'/dev/nvidia[0,2-3],/dev/dri/card1' is four files."""
    files = hostlist.expand(text)
    if text and not 0 < len(files) <= gres.MOST_GPUS:
        raise SlurmError(f"cannot read the device files {quote(text)} that slurmd -G lists")
    return tuple(files)


def _device(files: tuple[str, ...]) -> Device:
    """Of a GPU's several files, it takes the one that no other GPU has.

    For a MIG instance that is its compute instance's, whose number is above its GPU instance's.
    """
    for stem in OWN_FILES:
        numbered = {int(found[1]): file for file in files if (found := re.search(rf"/{stem}(\d+)$", file))}
        if numbered:
            return Device(0, "", numbered[max(numbered)], mig=stem == "nvidia-cap")
    return Device(0, "", files[-1])


def parse(output: str) -> list[Device]:
    """The order of the lines is that of Slurm's GPU indices. Their own `Index=` is the file's number."""
    lines = [
        (name, gpu_type, int(count), _files(text)) for name, gpu_type, count, text in LINE.findall(output)
    ]
    # With MultipleFiles=, as for a MIG instance, all the files of a line are one GPU.
    single_gpus = {files for name, _, count, files in lines if name == "gpu" and count == 1 and files}
    gpus: dict[tuple[str, ...], Device] = {}
    shard_order = []
    for name, gpu_type, count, files in lines:
        listed = [files] if files in single_gpus else [(file,) for file in files]
        for position, own in enumerate(listed):
            device = gpus.setdefault(own, _device(own))
            if gpu_type != "(null)" and not (name == "shard" and device.type):
                device.type = gpu_type
            if name == "shard":
                device.shards = (count + position) // len(listed)
                shard_order.append(own)
    return [gpus[own] for own in (shard_order if len(shard_order) == len(gpus) else gpus)]
