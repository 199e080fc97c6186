"""The `env` layer: each framework's own allocator variables."""

from __future__ import annotations

from ..frameworks.table import FRAMEWORKS
from .layer import Layer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..record import Edits
    from .layer import Enforcement


class Env(Layer):
    caps_each_process = True

    def apply(self, edits: Edits, task: Enforcement) -> None:
        for framework in FRAMEWORKS:
            framework.apply(edits, task.target)

    def audit(self, env: Mapping[str, str], task: Enforcement) -> dict[str, str]:
        causes = {framework.name: framework.audit(env, task.target) for framework in FRAMEWORKS}
        return {name: cause for name, cause in causes.items() if cause is not None}


LAYER = Env()
