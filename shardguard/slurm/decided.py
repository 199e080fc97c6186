"""SLURM_SHARDGUARD_DECISION: the job and its cap, or its reason for none.

    job=12 cap=3584M fraction=0.21875 procs=1 layers=env,python
    job=13 cap=none reason=opted_out
    job=14 cap=25% fraction=0.25 procs=1 layers=env,python step=0 by=import

Slurm passes SLURM_* on even under --export=NONE, so an inner step can tell that its user has had the notice.
It also tells `import shardguard` to leave the job alone. slurmd's log line has the same words.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

VARIABLE = "SLURM_SHARDGUARD_DECISION"


class Decided:
    """What an environment says. `budget.Decision.encode` writes it."""

    def __init__(self, env: Mapping[str, str]) -> None:
        fields = dict(word.partition("=")[::2] for word in env.get(VARIABLE, "").split())
        self.job = fields.get("job")  # None where nothing was decided
        self.reason = fields.get("reason", "")
        self.layers = fields.get("layers", "").split(",")
        # An import decides for its own step alone, since no plugin decides the steps inside that one.
        self.import_step = fields.get("step") if fields.get("by") == "import" else None
        # Equal for the same job and cap, though perhaps for another step or number of processes.
        self.job_and_cap = {key: fields[key] for key in fields.keys() - {"procs", "step", "by", "weight"}}
