"""The inventory, for a launch that cannot do without its shard counts."""

from __future__ import annotations

import time

from ..errors import ShardguardError, ShareError
from ..inventory import store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..inventory.device import Device
    from ..inventory.store import Inventory


def wait_for(load: Callable[[], Inventory | None], stepd: str, node: str, deadline: float) -> list[Device]:
    """The devices as the configuration has them now, or as last known if that cannot be found in time.

    The keeper is missing until slurmd restarts after the plugin was enabled, and cannot write to a full
    or read-only `state_dir`. So this asks slurmd itself, where it can, instead of waiting.
    """
    inventory = load()
    if inventory and inventory.is_current():
        return inventory.devices

    from ..inventory import slurmd  # slow to import, and seldom needed

    cause = "a device cgroup hides some GPUs from this step"
    if slurmd.sees_every_gpu():
        try:
            devices = slurmd.Slurmd.beside(stepd, node).devices(deadline - time.monotonic())
            inventory = load()
            return store.with_cards(devices, inventory.devices if inventory else [])
        except ShardguardError as error:
            if inventory:
                return inventory.devices  # the keeper can do no better
            cause = str(error)
    while not (inventory and inventory.is_current()) and time.monotonic() < deadline:
        time.sleep(0.02)
        inventory = load()
    if not inventory:
        raise ShareError(f"the node has no inventory, and {cause}; restart slurmd, or set shards_per_gpu=")
    return inventory.devices
