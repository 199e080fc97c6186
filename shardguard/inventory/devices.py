"""The one way to find a node's GPUs. Launches import this, so the slow sources are imported when needed.

The sources, best first:

1. The inventory, which the node's keeper maintains. It alone has the cards' memory and UUIDs.
2. `slurmd -G`, for a launch only. It has each GPU's exact shard count.
3. The controller's totals for the node, which are taken to be spread evenly over its GPUs.
"""

from __future__ import annotations

import time

from ..errors import ShardguardError, ShareError
from ..slurm import gres
from .device import Device
from .inventory import Inventory, load, with_cards

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class DeviceFinder:
    def __init__(self, node: str, state_dir: str | None = None, daemon_uid: int = 0) -> None:
        """Without a `state_dir` there is no inventory."""
        self._node = node
        self._state_dir = state_dir
        self._daemon_uid = daemon_uid

    def inventory(self) -> Inventory | None:
        return load(self._state_dir, self._node, self._daemon_uid) if self._state_dir else None

    def find(self, node_gres: Callable[[], str] | None = None) -> list[Device]:
        """From the inventory, or else from the node's `Gres=`, if the caller has a way to ask for that."""
        kept = self.inventory()
        if kept:
            return kept.devices
        return [Device(count, name) for name, count in gres.node_shards(node_gres())] if node_gres else []

    def find_for_launch(self, stepd: str, deadline: float) -> list[Device]:
        """The devices as the configuration has them now, or as last known if that cannot be found in time.

        The keeper is missing until slurmd restarts after the plugin was enabled, and cannot write to a full
        or read-only `state_dir`. So this runs the slurmd beside `stepd`, where it can, instead of waiting.
        """
        kept = self.inventory()
        if kept and kept.is_current():
            return kept.devices

        from . import slurmd

        cause = "a device cgroup hides some GPUs from this step"
        if slurmd.sees_every_gpu():
            try:
                devices = slurmd.Slurmd.beside(stepd, self._node).devices(deadline - time.monotonic())
                return with_cards(devices, self.find())
            except ShardguardError as error:
                if kept:
                    return kept.devices  # the keeper can do no better
                cause = str(error)
        while not (kept and kept.is_current()) and time.monotonic() < deadline:
            time.sleep(0.02)
            kept = self.inventory()
        if not kept:
            raise ShareError(
                f"the node has no inventory, and {cause}; restart slurmd, or set shards_per_gpu="
            )
        return kept.devices
