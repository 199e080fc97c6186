"""JAX: a fraction of the GPU, taken as it is needed."""

from ..record import Edits
from .target import Target, number, set_limit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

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


def wants_unified_memory(env: "Mapping[str, str]") -> bool:
    return env.get(UNIFIED, "").lower() in ("1", "true")


def has_policy_flag(env: "Mapping[str, str]") -> bool:
    return POLICY_FLAG in env.get("XLA_FLAGS", "")


def write_cap(edits: Edits, target: Target) -> None:
    kept, dropped = (NEW, OLD) if NEW in edits.env else (OLD, NEW)
    if dropped in edits.env:
        if (number(edits.env[dropped]) or 2) < (number(edits.env[kept]) or 2):
            kept, dropped = dropped, kept
        edits.set(dropped, None)
    set_limit(edits, kept, target.cap.text, target.cap, number)
    if wants_unified_memory(edits.env):
        edits.set(UNIFIED, "0")
        edits.warn(UNIFIED_IS_OFF)
    if has_policy_flag(edits.env) and not target.has_guard:
        edits.warn(f"JAX escapes the cap with --{POLICY_FLAG}; take it out of XLA_FLAGS")
    allocator = (edits.get(ALLOCATOR) or "").lower()
    if allocator in UNCAPPED_ALLOCATORS and not target.has_guard:
        edits.warn(f"JAX escapes the cap with {ALLOCATOR}={allocator}; unset it to stay within the cap")


def audit(env: "dict[str, str]", target: Target) -> "str | None":
    """What takes JAX past its fraction, if anything does."""
    if wants_unified_memory(env):
        return f"{UNIFIED} is on"
    if has_policy_flag(env):
        return f"XLA_FLAGS has --{POLICY_FLAG}"
    allocator = env.get(ALLOCATOR, "").lower()
    return f"{ALLOCATOR} is {allocator}" if allocator in UNCAPPED_ALLOCATORS else None
