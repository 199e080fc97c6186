"""A node's GPUs where its inventory may be missing or outdated. Launches import this."""

from __future__ import annotations

import posix
import time

from ..errors import ShardguardError, ShareError
from .device import AMD
from .inventory import Inventory, load, with_cards


def likely_vendor() -> str:
    """For GPUs of unknown vendor: the node has no inventory until slurmd restarts."""
    has_only_amd = posix.access("/dev/kfd", posix.F_OK) and not posix.access("/dev/nvidiactl", posix.F_OK)
    return AMD if has_only_amd else ""


def for_launch(state_dir: str, node: str, owner: int, stepd: str, deadline: float) -> Inventory:
    """The devices as the configuration has them now, or as last known if that cannot be found in time.

    The keeper is missing until slurmd restarts after the plugin was enabled, and cannot write to a full
    or read-only `state_dir`. So this runs the slurmd beside `stepd`, where it can, instead of waiting.
    """
    kept = load(state_dir, node, owner)
    if kept and kept.is_current():
        return kept

    from . import slurmd  # which is slow to import

    cause = "a device cgroup hides some GPUs from this step"
    if slurmd.sees_every_gpu():
        try:
            program = stepd.rpartition("/")[0] + "/slurmd"
            devices = slurmd.Slurmd(program, node).devices(deadline - time.monotonic())
            known = load(state_dir, node, owner)
            return Inventory(with_cards(devices, known), {}, known.alike if known else "")
        except ShardguardError as error:
            if kept:
                return kept  # the keeper can do no better
            cause = str(error)
    while not (kept and kept.is_current()) and time.monotonic() < deadline:
        time.sleep(0.02)
        kept = load(state_dir, node, owner)
    if not kept:
        raise ShareError(f"the node has no inventory, and {cause}; restart slurmd, or set shards_per_gpu=")
    return kept
