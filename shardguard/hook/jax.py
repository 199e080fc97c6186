"""JAX: lowers the memory fraction that its GPU client is made with. A client has one for all of its GPUs."""

import atexit
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from ..frameworks import jax
from ..frameworks.jax import ALLOCATOR, NAME, NEW, OLD, PREALLOCATE
from ..frameworks.target import number
from ..state.ledger import SIZED_ITSELF
from . import driver, shortage, variables
from .caps import as_seen, cap_of, current_plan, ordinals
from .faults import contained, escapes, tell

PLATFORMS = ("cuda", "rocm")
CAPPED_ALLOCATORS = ("default", "bfc", "vmm")


def _turn_off_unified_memory() -> None:
    """Protein folding tools set it in Python, just before they import JAX."""
    if current_plan() and jax.is_on(os.environ.get(jax.UNIFIED, "")):
        os.environ[jax.UNIFIED] = "0"
        tell(jax.UNIFIED, jax.UNIFIED_IS_OFF)


def _with_variables_mended(reader: "Callable[..., Any]") -> "Callable[..., Any]":
    """With both fraction variables set, these functions raise, and JAX carries on without its GPU."""

    @functools.wraps(reader)
    def read(*args: Any, **kwargs: Any) -> Any:
        with contained(NAME):
            _turn_off_unified_memory()
            variables.rewrite([OLD, NEW, PREALLOCATE])
        return reader(*args, **kwargs)

    return read


def _capped(options: "dict[str, Any]") -> "dict[str, Any]":
    plan = current_plan()
    if not plan:
        return options
    if options.get("allocator", "default") not in CAPPED_ALLOCATORS:
        escapes(NAME, f"{ALLOCATOR}={options['allocator']} has no limit")
    elif jax.POLICY_FLAG in os.environ.get("XLA_FLAGS", ""):
        escapes(NAME, f"--{jax.POLICY_FLAG} in XLA_FLAGS overrides its limit")
    _turn_off_unified_memory()
    devices = options.get("visible_devices") or ordinals(plan)
    preallocates = options.get("preallocate", True)
    limits = [cap_of(plan.leaving_reserve(), ordinal).fraction for ordinal in devices]
    for ordinal in devices if preallocates else ():
        driver.flag(ordinal, SIZED_ITSELF)
    own = [number(variables.users(name)) for name in (OLD, NEW)]
    asked = number(str(options.get("memory_fraction")))
    # Our own variable holds the least of the step's caps, which may be on a GPU that this client leaves out.
    if asked != number(variables.ours(OLD) or variables.ours(NEW)):
        own.append(asked)
    limits += [as_seen(plan, ordinal, each, preallocates) for each in own if each for ordinal in devices]
    return {**options, "memory_fraction": min(limits)}


def _read_error(text: str) -> "tuple[int, int] | None":
    """'RESOURCE_EXHAUSTED: … while trying to allocate 3.00GiB'. It names no GPU, so take the fullest."""
    wanted = shortage.size_after("RESOURCE_EXHAUSTED.*trying to allocate ", text)
    backends = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", {}) if wanted else {}
    held = [
        ((device.memory_stats() or {}).get("bytes_in_use", 0), device.local_hardware_id)
        for name in PLATFORMS
        if name in backends
        for device in backends[name].local_devices()
    ]
    return (max(held)[1], max(held)[0] + wanted) if held else None


@contained(NAME)
def patch(xla_client: Any) -> None:
    if hasattr(xla_client, "XlaRuntimeError"):
        shortage.explain_errors(xla_client.XlaRuntimeError, _read_error, keeps=True)
        atexit.register(shortage.explain_uncaught, ValueError, _read_error)  # its fast dispatch raises that
    if set(PLATFORMS) & set(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", ())):
        escapes(NAME, "it had started before shardguard was imported")
    for name in ("generate_pjrt_gpu_plugin_options", "make_gpu_client"):
        if hasattr(xla_client, name):
            setattr(xla_client, name, _with_variables_mended(getattr(xla_client, name)))
    if hasattr(xla_client, "make_gpu_client") and not hasattr(xla_client, "make_c_api_client"):
        return  # from before plugins, when the variables were all there was
    make_client = xla_client.make_c_api_client

    @functools.wraps(make_client)
    def make_capped_client(plugin_name: str, options: Any = None, *args: Any, **kwargs: Any) -> Any:
        if plugin_name in PLATFORMS:
            with contained(NAME):
                options = _capped(dict(options or {}))
        return make_client(plugin_name, options, *args, **kwargs)

    xla_client.make_c_api_client = make_capped_client
