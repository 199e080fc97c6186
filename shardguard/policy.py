"""From one task's allocation and environment to its new environment and its messages. Pure."""

from __future__ import annotations

from . import budget, messages, option, record
from .layers import apptainer, ranks
from .layers.apply import apply as apply_layers
from .layers.apply import avoid_preallocation
from .plan import LEDGER, Plan
from .plan import VARIABLE as PLAN
from .slurm import decided
from .text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .layers.apply import Files
    from .settings import Settings
    from .slurm.allocation import Allocation

DECIDED = decided.VARIABLE


class Outcome:
    def __init__(self, env: dict[str, str], decision: budget.Decision) -> None:
        self.env = env
        self.decision = decision
        self.lines: list[str] = []  # for the user


def without_cap(env: Mapping[str, str]) -> dict[str, str]:
    """The environment as the user made it."""
    restored = {name: value for name, value in env.items() if not ranks.is_copy(name)}
    record.undo(restored)
    for name in (DECIDED, PLAN, LEDGER):  # after `env -i`, the driver layer restores these without the record
        restored.pop(name, None)
    return restored


def run(
    env: Mapping[str, str],
    allocation: Allocation,
    settings: Settings,
    flag: str,
    files: Files,
    told_elsewhere: bool = False,
) -> Outcome:
    """`flag` is the option's value in force, or "". `told_elsewhere`: another node announces the same cap."""
    twin = env.get(option.TWIN, "")
    request = option.parse(option.in_force(flag, twin)) or option.Request()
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
    settings = settings.with_layers(decision.layers)
    edits = record.Edits(outcome.env)
    if decision.plan and not decision.reason:
        apply_layers(edits, decision.plan, settings, files)
        outcome.lines += edits.warnings
        _copy_for_ranks(outcome.env, decision.plan, files)
    elif decision.reason in ("whole_gpu", "slurm_enforces") and PLAN in env:
        # Ranks here must not obey the first node's plan.
        whole = Plan.of_shards(0, 1, 1, 0).changed(step=allocation.step_name)
        _copy_for_ranks(outcome.env, whole, files)
    is_news = not (told_elsewhere or summary.has_same_cap(decided.Decided.read(env)))  # or by the outer step
    if decision.defers:
        avoid_preallocation(edits)
        if is_news and not (settings.quiet or request.quiet):
            outcome.lines.append(messages.limited_by_slurm(allocation))
    if decision.plan and decision.reason != "other_partition" and is_news:
        if not decision.plan.quiet:
            outcome.lines.append(messages.notice(allocation, decision, decision.plan, settings))
        if decision.off_ignored and not decision.reason:
            outcome.lines.append(messages.OFF_IGNORED if request.off else messages.LAYERS_KEPT)
    return outcome


def _copy_for_ranks(env: dict[str, str], plan: Plan, files: Files) -> None:
    """These stay out of the record, which mpiexec overwrites too. `without_cap` knows them by name."""
    copies = ranks.copies(env, plan, files.ledger)
    env.update(copies)
    if apptainer.CARRIED in env:
        env.update({apptainer.PASSED + name: value for name, value in copies.items()})
