"""Which programs an environment still holds to a cap, after whatever a script has done to it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from .. import plan as plans
from .. import record
from ..layers import alloc_conf, cupy, jax, julia, paddle, pytorch
from ..layers.apply import Files
from ..layers.target import Target

HOOKED = ("PyTorch", "JAX", "TensorFlow", "CuPy")
BY_VARIABLE = {
    "JAX": (jax, (jax.OLD, jax.NEW)),
    "CuPy": (cupy, (cupy.VARIABLE,)),
    "CUDA.jl": (julia, (julia.VARIABLE,)),
    "Paddle": (paddle, (paddle.VARIABLE,)),
}
PROGRAMS = (*HOOKED, "CUDA.jl", "Paddle", "other CUDA programs")


class Holder(NamedTuple):
    program: str
    layers: list[str]  # those that hold it now; none where the cap is undone
    changes: list[str]  # what has taken the others away


def _changed(env: Mapping[str, str], name: str) -> str:
    return f"{name} allows more than the cap" if name in env else f"{name} is unset"


def _variables(env: Mapping[str, str], target: Target) -> dict[str, str]:
    """What has undone the `env` layer for each program, or "". A value that the layer would keep is fine."""
    own = alloc_conf.fraction(alloc_conf.parse(env.get(pytorch.VARIABLE, ""))[0].get(alloc_conf.FRACTION, ""))
    hidden = [f"{name} hides {pytorch.VARIABLE}" for name in pytorch.HIDING if name in env]
    within = own is not None and own <= target.cap.fraction
    found = {"PyTorch": hidden[0] if hidden else "" if within else _changed(env, pytorch.VARIABLE)}
    for program, (module, names) in BY_VARIABLE.items():
        fresh, again = record.Edits({}), record.Edits(dict(env))
        module.apply(fresh, target)
        module.apply(again, target)
        if any(name in fresh.env for name in names):
            found[program] = next((_changed(env, n) for n in names if again.get(n) != env.get(n)), "")
    allocator = env.get(jax.ALLOCATOR, "").lower()
    if allocator in jax.UNCAPPED_ALLOCATORS:
        found["JAX"] = f"{jax.ALLOCATOR} is {allocator}"
    return found


def _hook(env: Mapping[str, str], folder: str) -> str:
    entries = env.get("PYTHONPATH", "").split(":")
    if folder not in entries:
        return "PYTHONPATH has lost the hook"
    for entry in entries[: entries.index(folder)]:
        if any(os.path.exists(os.path.join(entry, name)) for name in ("sitecustomize.py", "sitecustomize")):
            return f"the sitecustomize in {entry or '.'} comes before the hook"
    return "" if plans.VARIABLE in env else f"{plans.VARIABLE} is unset"


def _guard(env: Mapping[str, str], library: str) -> str:
    if library not in env.get("LD_PRELOAD", "").replace(" ", ":").split(":"):
        return "LD_PRELOAD has lost the library"
    return next((f"{name} is unset" for name in (plans.VARIABLE, "SHARDGUARD_LEDGER") if name not in env), "")


def holders(env: Mapping[str, str], plan: plans.Plan, layers: tuple[str, ...], files: Files) -> list[Holder]:
    """Only the programs that these layers hold at a launch."""
    wrote = record.written(env)
    undone: dict[str, dict[str, str]] = {}
    if "env" in layers:
        undone["env"] = _variables(env, Target(plan.smallest_cap(), layers))
    if "python" in layers:
        undone["python"] = dict.fromkeys(HOOKED, _hook(env, wrote.get("PYTHONPATH") or files.hook))
    if "driver" in layers:
        undone["driver"] = dict.fromkeys(PROGRAMS, _guard(env, wrote.get("LD_PRELOAD") or files.guard))
    found = []
    for program in PROGRAMS:
        causes = {layer: by[program] for layer, by in undone.items() if program in by}
        if causes:
            intact = [layer for layer, cause in causes.items() if not cause]
            found.append(Holder(program, intact, list(dict.fromkeys(filter(None, causes.values())))))
    return found
