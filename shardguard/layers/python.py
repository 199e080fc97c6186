"""The `python` layer: puts the start-up hook, `hook/site/sitecustomize.py`, on PYTHONPATH."""

import posix

from .. import plan
from ..frameworks.table import HOOKED
from ..frameworks.target import Target
from ..record import written
from .files import Files


def _what_hides_the_hook(env: dict[str, str], folder: str) -> str:
    entries = [entry.rstrip("/") or entry for entry in env.get("PYTHONPATH", "").split(":")]
    if folder not in entries:
        return "PYTHONPATH has lost the hook"
    for entry in (entry or "." for entry in entries[: entries.index(folder)]):
        if any(posix.access(f"{entry}/sitecustomize{ending}", posix.F_OK) for ending in (".py", "")):
            return f"the sitecustomize in {entry} comes before the hook"
    return "" if plan.VARIABLE in env else f"{plan.VARIABLE} is unset"


def apply(target: Target, files: Files) -> None:
    target.prepend("PYTHONPATH", files.hook)


def audit(target: Target, files: Files) -> dict[str, str]:
    cause = _what_hides_the_hook(target.env, written(target.env).get("PYTHONPATH") or files.hook)
    return {framework.name: cause for framework in HOOKED}
