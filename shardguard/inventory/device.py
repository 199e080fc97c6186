"""One of Slurm's GPUs on a node: an entry of the inventory."""

from __future__ import annotations

NVIDIA, AMD, OTHER = "nvidia", "amd", "other"


class Device:
    def __init__(
        self,
        shards: int,
        type: str = "",
        file: str = "",
        mig: bool = False,
        uuid: str = "",
        memory: int = 0,
        vendor: str = "",
        pci: str = "",
    ) -> None:
        self.shards = shards  # 0 on a GPU that is not sharded
        self.type = type
        self.file = file  # the device file that only holders of this GPU may open
        self.mig = mig
        self.uuid = uuid  # "" until the driver has answered, and for a card that has none
        self.memory = memory  # bytes, or 0 where unknown
        self.vendor = vendor  # "" where unknown, which counts as NVIDIA
        self.pci = pci  # "0000:3b:00.0", or ""

    @property
    def is_countable(self) -> bool:
        """Whether NVIDIA's Linux driver runs it, as the driver layer needs. Under WSL it does not."""
        return self.vendor in ("", NVIDIA) and not self.file.endswith("/dxg")
