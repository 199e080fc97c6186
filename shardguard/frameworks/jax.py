"""JAX: a fraction of the GPU, taken as it is needed."""

from .target import Target, number

NAME = "JAX"
# Every JAX knows the old name. With both set, even to the same value, JAX falls back to the CPU.
OLD, NEW = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
UNCAPPED_ALLOCATORS = ("platform", "cuda_async", "address")
UNIFIED = "TF_FORCE_UNIFIED_MEMORY"
UNIFIED_IS_OFF = (
    f"{UNIFIED} is turned off: JAX would fill the whole GPU, your neighbours' shares too, before it "
    "spilled to the host; ask for more shards, or for a whole GPU to keep the spill"
)
POLICY_FLAG = "xla_gpu_memory_fraction_policy"  # from JAX 0.12, it overrides the fraction


def is_on(value: str) -> bool:
    return value.lower() in ("1", "true")


def write_cap(target: Target) -> None:
    kept, dropped = (NEW, OLD) if NEW in target.env else (OLD, NEW)
    if dropped in target.env:
        if (number(target.env[dropped]) or 2) < (number(target.env[kept]) or 2):
            kept, dropped = dropped, kept
        target.set(dropped, None)
    target.set_limit(kept, target.cap.text, number)
    if is_on(target.env.get(UNIFIED, "")):
        target.set(UNIFIED, "0")
        target.warn(UNIFIED_IS_OFF)
    if POLICY_FLAG in target.env.get("XLA_FLAGS", "") and not target.has_guard:
        target.warn(f"JAX escapes the cap with --{POLICY_FLAG}; take it out of XLA_FLAGS")
    allocator = target.env.get(ALLOCATOR, "").lower()
    if allocator in UNCAPPED_ALLOCATORS and not target.has_guard:
        target.warn(f"JAX escapes the cap with {ALLOCATOR}={allocator}; unset it to stay within the cap")


def audit(target: Target) -> "str | None":
    """What takes JAX past its fraction, if anything does."""
    if is_on(target.env.get(UNIFIED, "")):
        return f"{UNIFIED} is on"
    if POLICY_FLAG in target.env.get("XLA_FLAGS", ""):
        return f"XLA_FLAGS has --{POLICY_FLAG}"
    allocator = target.env.get(ALLOCATOR, "").lower()
    return f"{ALLOCATOR} is {allocator}" if allocator in UNCAPPED_ALLOCATORS else None
