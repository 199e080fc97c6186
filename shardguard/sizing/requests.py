"""A request for more or fewer shards, in words. The hook loads this, so it runs on Python 3.6."""

LONGEST_TYPE = 64


def gres_name(gpu_type: str) -> str:
    """'shard:a100'. A type that is not one plain word is left out."""
    is_plain = 0 < len(gpu_type) <= LONGEST_TYPE and all(
        c < "~" and (c.isalnum() or c in "_-.+") for c in gpu_type
    )
    return f"shard:{gpu_type}" if is_plain else "shard"


def remedy(shards: "int | None", total: int, gres: str) -> str:
    """For a job that needs so many of a GPU's `total` shards; None for more than all.

    `gres` is the plan's. guard/refusal.c has the same words.
    """
    if not shards:
        return "even the whole GPU is too small"
    if shards >= total:
        return "only a whole GPU would do" + (f": --gres=gpu{gres[len('shard') :]}:1" if gres else "")
    return f"ask for --gres={gres}:{shards}" if gres else f"ask for {shards} shards of this GPU"
