"""From one task's allocation and environment to its new environment and its messages. Pure."""

from __future__ import annotations

from . import budget, decided, messages, option, record
from .layers.apply import apply as apply_layers
from .text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .allocation import Allocation
    from .layers.apply import Files
    from .settings import Settings

DECIDED = decided.VARIABLE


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
    summary = decision.summary(settings).for_job(job)
    outcome.env[DECIDED] = summary.encode()
    if decision.plan and not decision.reason:
        edits = record.Edits(outcome.env)
        apply_layers(edits, decision.plan, settings, files)
        outcome.lines += edits.warnings
    is_news = not summary.has_same_cap(decided.Decided.read(env))  # against the step around this one
    if decision.plan and decision.reason != "other_partition" and is_news:
        if not settings.quiet:
            outcome.lines.append(messages.notice(allocation, decision, decision.plan, settings, spelling))
        elif decision.off_ignored and not decision.reason:
            outcome.lines.append(messages.OFF_IGNORED)
    return outcome
