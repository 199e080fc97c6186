"""From one task's allocation and environment to its new environment and its messages. Pure."""

from __future__ import annotations

from . import budget, messages, option, record
from .layers.apply import apply as apply_layers
from .text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .layers.apply import Files
    from .settings import Settings
    from .slurm.allocation import Allocation

# The job and its cap, or its reason for none. Slurm passes SLURM_* on even under --export=NONE, so an inner
# step can tell that its user has had the notice. It also tells `import shardguard` to leave the job alone.
DECIDED = "SLURM_SHARDGUARD_DECISION"


class Outcome:
    def __init__(self, env: dict[str, str], decision: budget.Decision) -> None:
        self.env = env
        self.decision = decision
        self.lines: list[str] = []  # for the user


def without_cap(env: Mapping[str, str]) -> dict[str, str]:
    """The environment as the user made it."""
    restored = dict(env)
    restored.pop(DECIDED, None)
    record.undo(restored)
    return restored


def run(
    env: Mapping[str, str],
    allocation: Allocation,
    settings: Settings,
    flag: str,
    files: Files,
    spelling: str = "--shardguard=",
) -> Outcome:
    """`flag` is the option's value in force, or "". `spelling` is how the notice tells users to give one."""
    twin = env.get(option.TWIN, "")
    request = option.parse(flag) or option.parse(twin) or option.Request()
    decision = budget.decide(allocation, settings, request)
    outcome = Outcome(without_cap(env), decision)
    if not allocation.gpus:
        return outcome

    for name, text in (("--shardguard", flag), (option.TWIN, twin)):
        if text and not option.parse(text):
            outcome.lines.append(f"ignoring {name}={quote(text)}: expected {option.VALID}")
    job = env.get("SLURM_JOB_ID", "")[:20]  # in a heterogeneous step this is the leader's, as readers see it
    outcome.env[DECIDED] = f"job={job} {messages.outcome(decision, settings)}"
    if decision.plan and not decision.reason:
        edits = record.Edits(outcome.env)
        apply_layers(edits, decision.plan, settings, files)
        outcome.lines += edits.warnings
    if decision.plan and decision.reason != "other_partition" and _is_news(env, outcome.env):
        if not settings.quiet:
            outcome.lines.append(messages.notice(allocation, decision, decision.plan, settings, spelling))
        elif decision.off_ignored and not decision.reason:
            outcome.lines.append(messages.OFF_IGNORED)
    return outcome


def _is_news(before: Mapping[str, str], after: Mapping[str, str]) -> bool:
    """Whether the cap differs from that of the step around this one. The same cap may have other procs."""
    old, new = (set(env.get(DECIDED, "").split()) for env in (before, after))
    return any(not word.startswith(("procs=", "step=", "by=")) for word in old ^ new)
