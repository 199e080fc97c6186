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
    from collections.abc import Mapping, Sequence

    from ..plan import Plan

VARIABLE = "SLURM_SHARDGUARD_DECISION"


class Decided:
    def __init__(self, fields: Mapping[str, str]) -> None:
        self._fields = dict(fields)
        self.job = fields.get("job")  # None where nothing was decided
        self.reason = fields.get("reason", "")
        self.layers = fields.get("layers", "").split(",")
        self.import_step = fields.get("step") if fields.get("by") == "import" else None

    @classmethod
    def of(cls, plan: Plan | None, reason: str, layers: Sequence[str], off_ignored: bool) -> Decided:
        fields = {"cap": "none", "reason": reason} if reason else {}
        if plan:
            cap = plan.smallest_cap()
            fields["would_cap" if reason else "cap"] = f"{cap.mib}M" if cap.mib else cap.percent
            procs = max(gpu.procs for gpu in plan.gpus)
            fields.update(fraction=cap.text, procs=str(procs), layers=",".join(layers))
        return cls({**fields, "off": "ignored"} if off_ignored else fields)

    @classmethod
    def read(cls, env: Mapping[str, str]) -> Decided:
        return cls(dict(word.partition("=")[::2] for word in env.get(VARIABLE, "").split()))

    def for_job(self, job: str) -> Decided:
        return Decided({"job": job, **self._fields})

    def by_import(self, step: str) -> Decided:
        """Such a decision holds for that step alone, since no plugin decides the steps inside it."""
        return Decided({**self._fields, "step": step, "by": "import"})

    def encode(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self._fields.items())

    def has_same_cap(self, other: Decided) -> bool:
        """The same job and cap, though perhaps for another step or number of processes."""
        return all(key in ("procs", "step", "by") for key, _ in self._fields.items() ^ other._fields.items())
