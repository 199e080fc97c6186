"""The layers in use, together."""

from ..fields import Fields
from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from ..plan import VARIABLE, Plan
from . import driver, env, python, view
from .files import Files

MODULES = {"env": env, "python": python, "driver": driver, "view": view}


def suited(layers: tuple[str, ...], countable: list[bool]) -> tuple[str, ...]:
    """`countable` says of each of a task's GPUs whether the library can count its memory."""
    # The fractions apply to every GPU, so under `view` every one must look smaller.
    suits = {"driver": any(countable), "view": all(countable)}
    return tuple(name for name in layers if suits.get(name, True))


def apply_layers(
    env: dict[str, str], plan: Plan, layers: tuple[str, ...], files: Files, expandable_segments: bool = False
) -> list[str]:
    """Writes a plan into an environment, and returns the warnings."""
    target = Target(env, plan.smallest_cap(), layers, expandable_segments)
    target.set("SHARDGUARD_FRACTION", target.cap.text)
    target.set("SHARDGUARD_LIMIT_MB", str(target.cap.mib) if target.cap.mib else None)
    target.set(VARIABLE, plan.encode())
    for name in layers:
        MODULES[name].apply(target, files)
    return target.warnings


class Audit(Fields):
    """Whether an environment still holds one program to its cap, after whatever a script has done to it."""

    program: str
    layers: list[str]  # those that hold it now; none where the cap is undone
    changes: list[str]  # what has undone the others


def audit(env: dict[str, str], plan: Plan, layers: tuple[str, ...], files: Files) -> list[Audit]:
    """Covers only the programs that these layers hold at a launch."""
    found = {framework.name: Audit(framework.name, [], []) for framework in FRAMEWORKS}
    for name in layers:
        for program, cause in MODULES[name].audit(Target(env, plan.smallest_cap(), layers), files).items():
            own = found.setdefault(program, Audit(program, [], []))
            if not cause:
                own.layers.append(name)
            elif cause not in own.changes:
                own.changes.append(cause)
    return [own for own in found.values() if own.layers or own.changes]
