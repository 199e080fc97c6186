"""The `env` layer: each framework's own allocator variables."""

from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from ..record import Edits
from .files import Files


def apply(edits: Edits, target: Target, files: Files) -> None:
    for framework in FRAMEWORKS:
        framework.apply(edits, target)


def audit(env: dict[str, str], target: Target, files: Files) -> dict[str, str]:
    causes = {framework.name: framework.audit(env, target) for framework in FRAMEWORKS}
    return {name: cause for name, cause in causes.items() if cause is not None}
