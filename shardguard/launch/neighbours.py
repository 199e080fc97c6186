"""A step on many nodes announces each cap once. The nodes cannot talk, so each judges the one before it."""

from __future__ import annotations

from ..slurm import hostlist

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..inventory.inventory import Inventory
    from ..slurm.allocation import Allocation


def previous_has_same_cap(node: str, env: Mapping[str, str], held: Allocation, inventory: Inventory) -> bool:
    """False where that is in doubt: a notice too many does less harm than none."""
    if env.get("SLURM_NODEID", "0") == "0" or "SLURM_HET_SIZE" in env or not held.job or held.job.resized:
        return False
    nodes = hostlist.expand(env.get("SLURM_STEP_NODELIST", ""))
    tasks = hostlist.task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    if node not in nodes[1:] or len(tasks) != len(nodes):
        return False
    position = nodes.index(node)
    if tasks[position - 1] != tasks[position] or nodes[position - 1] not in hostlist.expand(inventory.alike):
        return False
    # Slurm gives as many shards to nodes with as many tasks, but not always on the same GPUs.
    kinds = {(gpu.type, gpu.shards, gpu.memory) for gpu in inventory.devices if gpu.shards}
    return held.job.uniform or (len(kinds) == 1 and len(held.gpus) == 1)
