"""The `env` layer: each framework's own allocator variables."""

from __future__ import annotations

from ..frameworks.table import FRAMEWORKS
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..record import Edits
    from .layer import Coverage, Task


class Env(Layer):
    def apply(self, edits: Edits, task: Task) -> None:
        for framework in FRAMEWORKS:
            framework.apply(edits, task.target)

    def describe(self, coverage: Coverage) -> None:
        coverage.per_process = [each.name_without_hook for each in FRAMEWORKS if each.name_without_hook]

    def audit(self, env: Mapping[str, str], task: Task) -> dict[str, str]:
        causes = {framework.name: framework.audit(env, task.target) for framework in FRAMEWORKS}
        return {name: cause for name, cause in causes.items() if cause is not None}


LAYER = Env()
