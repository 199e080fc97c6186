"""A request for more or fewer shards, in words. The hook loads this, so it runs on Python 3.6."""

from ..plan import MIB, Gpu, Plan, cap_size
from .advice import fewest_shards

LONGEST_TYPE = 64


def gres_name(gpu_type: str) -> str:
    """'shard:a100'. A type that is not one plain word is left out."""
    is_plain = 0 < len(gpu_type) <= LONGEST_TYPE and all(
        c < "~" and (c.isalnum() or c in "_-.+") for c in gpu_type
    )
    return f"shard:{gpu_type}" if is_plain else "shard"


def size_flag(gpu: Gpu, shards: int, headroom: int, procs: int) -> str:
    """The --shard-mem that gives so many shards of this GPU."""
    return f"--shard-mem={cap_size(shards * gpu.memory // gpu.total // procs, headroom) // MIB}M"


def remedy(size: int, gpu: Gpu, plan: Plan, headroom: int) -> str:
    """For a job whose processes each need a cap of `size`, in the flag that it was asked for with.

    guard/refusal.c has the same words.
    """
    shards, gres, by_size = fewest_shards(size, gpu, headroom), plan.gres, plan.by_size
    start = "only a whole GPU would do: " if shards == gpu.total else "ask for "
    if not shards and plan.larger:
        name, memory, total = plan.larger
        gres, by_size = f"shard:{name}", by_size or int(not total)
        gpu = gpu.changed(memory=memory, total=(memory >> 30 or 1) if by_size else total)
        shards, start = fewest_shards(size, gpu, headroom), f"only a larger GPU would do, such as {name}: "
    if not shards:
        return "even the whole GPU is too small"
    if by_size:
        return start + size_flag(gpu, shards, plan.headroom, by_size)
    if not gres:
        return start[:-2] if shards == gpu.total else f"ask for {shards} shards of this GPU"
    return start + (
        f"--gres=gpu{gres[len('shard') :]}:1" if shards == gpu.total else f"--gres={gres}:{shards}"
    )
