"""The layers in use, together."""

from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from ..plan import VARIABLE, Plan
from ..record import Edits
from . import driver, env, python, view
from .files import Files

MODULES = {"env": env, "python": python, "driver": driver, "view": view}


def suited(layers: tuple[str, ...], countable: list[bool]) -> tuple[str, ...]:
    """`countable` says of each of a task's GPUs whether the library can count its memory."""
    # The fractions apply to every GPU, so under `view` every one must look smaller.
    suits = {"driver": any(countable), "view": all(countable)}
    return tuple(name for name in layers if suits.get(name, True))


def apply_layers(
    edits: Edits, plan: Plan, layers: tuple[str, ...], files: Files, expandable_segments: bool = False
) -> None:
    """Writes a plan into an environment."""
    cap = plan.smallest_cap()
    edits.set("SHARDGUARD_FRACTION", cap.text)
    edits.set("SHARDGUARD_LIMIT_MB", str(cap.mib) if cap.mib else None)
    edits.set(VARIABLE, plan.encode())
    for name in layers:
        MODULES[name].apply(edits, Target(cap, layers, expandable_segments), files)


class Audit:
    """Whether an environment still holds one program to its cap, after whatever a script has done to it."""

    def __init__(self, program: str) -> None:
        self.program = program
        self.layers: list[str] = []  # those that hold it now; none where the cap is undone
        self.changes: list[str] = []  # what has undone the others


def audit(environ: dict[str, str], plan: Plan, layers: tuple[str, ...], files: Files) -> list[Audit]:
    """Covers only the programs that these layers hold at a launch."""
    target = Target(plan.smallest_cap(), layers)
    found = {framework.name: Audit(framework.name) for framework in FRAMEWORKS}
    for name in layers:
        for program, cause in MODULES[name].audit(environ, target, files).items():
            own = found.setdefault(program, Audit(program))
            if not cause:
                own.layers.append(name)
            elif cause not in own.changes:
                own.changes.append(cause)
    return [own for own in found.values() if own.layers or own.changes]
