"""The `python` layer: puts the start-up hook, `hook/site/sitecustomize.py`, on PYTHONPATH."""

from __future__ import annotations

import posix

from .. import plan, record
from ..frameworks.table import FRAMEWORKS
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..record import Edits
    from .layer import Enforcement

HOOKED = [framework for framework in FRAMEWORKS if framework.patches]


def _what_hides_the_hook(env: Mapping[str, str], folder: str) -> str:
    entries = [entry.rstrip("/") or entry for entry in env.get("PYTHONPATH", "").split(":")]
    if folder not in entries:
        return "PYTHONPATH has lost the hook"
    for entry in (entry or "." for entry in entries[: entries.index(folder)]):
        if any(posix.access(f"{entry}/sitecustomize{ending}", posix.F_OK) for ending in (".py", "")):
            return f"the sitecustomize in {entry} comes before the hook"
    return "" if plan.VARIABLE in env else f"{plan.VARIABLE} is unset"


class Python(Layer):
    caps_each_process = True

    def apply(self, edits: Edits, task: Enforcement) -> None:
        edits.prepend("PYTHONPATH", task.files.hook)

    def audit(self, env: Mapping[str, str], task: Enforcement) -> dict[str, str]:
        cause = _what_hides_the_hook(env, record.written(env).get("PYTHONPATH") or task.files.hook)
        return {framework.name: cause for framework in HOOKED}


LAYER = Python()
