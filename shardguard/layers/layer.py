"""What every layer does: it applies itself, and audits an environment."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from ..frameworks.target import Target
    from ..plan import Plan
    from ..record import Edits


class Files:
    """Where the layers' files are on this node."""

    def __init__(self, package: str, guard: str = "", ledger: str = "") -> None:
        self.library = guard.rpartition("/")[0]  # PREFIX/lib/shardguard; "" without an installation
        self.hook = package + "/hook/site"
        self.guard = guard
        self.ledger = ledger  # "" where root could not make one


class Enforcement:
    """What the layers enforce on one task."""

    def __init__(self, plan: Plan, target: Target, files: Files) -> None:
        self.plan = plan
        self.target = target
        self.files = files


class Layer:
    # For the notice:
    caps_each_process = False
    holds_job_together = False

    def suits(self, countable: Sequence[bool]) -> bool:
        """False where it must stand aside. `countable` has an entry for each of a task's GPUs."""
        return True

    def apply(self, edits: Edits, task: Enforcement) -> None:
        raise NotImplementedError

    def audit(self, env: Mapping[str, str], task: Enforcement) -> dict[str, str]:
        """For each program that this layer holds at a launch: what has undone that in `env`, or ""."""
        raise NotImplementedError
