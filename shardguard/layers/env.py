"""The `env` layer: each framework's own allocator variables."""

from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from .files import Files


def apply(target: Target, files: Files) -> None:
    for framework in FRAMEWORKS:
        framework.apply(target)


def audit(target: Target, files: Files) -> dict[str, str]:
    causes = {framework.name: framework.audit(target) for framework in FRAMEWORKS}
    return {name: cause for name, cause in causes.items() if cause is not None}
