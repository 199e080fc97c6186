"""From one task's allocation and environment to its new environment and its messages. Pure."""

from . import budget, messages, option, record
from .fields import Fields
from .frameworks.table import FRAMEWORKS
from .layers import ranks
from .layers.apply import apply_layers
from .layers.files import Files
from .plan import LEDGER, VARIABLE, Plan
from .settings import Settings
from .slurm import decided
from .slurm.allocation import Allocation
from .text import quote

DECIDED = decided.VARIABLE


class Outcome(Fields):
    env: dict[str, str]
    decision: budget.Decision
    lines: list[str]  # for the user


def without_cap(env: dict[str, str]) -> dict[str, str]:
    """The environment as the user made it."""
    restored = {name: value for name, value in env.items() if not ranks.is_copy(name)}
    record.undo(restored)
    # After `env -i`, the driver layer restores these without the record.
    for name in (DECIDED, VARIABLE, LEDGER):
        restored.pop(name, None)
    return restored


def run(
    env: dict[str, str],
    allocation: Allocation,
    settings: Settings,
    flag: str,
    files: Files,
    told_elsewhere: bool = False,
) -> Outcome:
    """`flag` is the option's value in force, or "". `told_elsewhere`: another node announces the same cap."""
    twin = env.get(option.TWIN, "")
    request = option.parse(flag) or option.parse(twin) or option.Request()
    decision = budget.decide(allocation, settings, request)
    new = without_cap(env)
    if not allocation.gpus:
        return Outcome(new, decision, [])

    lines = []
    for name, text in (("--shardguard", flag), (option.TWIN, twin)):
        if text and not option.parse(text):
            lines.append(f"ignoring {name}={quote(text)}: expected {option.VALID}")
    job = env.get("SLURM_JOB_ID", "")[:20]  # in a heterogeneous step this is the leader's, as readers see it
    new[DECIDED] = f"job={job} {decision.encode()}"
    if decision.plan and not decision.reason:
        lines += apply_layers(new, decision.plan, decision.layers, files, settings.expandable_segments)
        ranks.add_copies(new, decision.plan, files.ledger)
    elif decision.reason in ("whole_gpu", "slurm_enforces") and VARIABLE in env:
        # Ranks here must not obey the first node's plan.
        ranks.add_copies(new, Plan.of_shards(0, 1, 1, 0).changed(step=allocation.step_name), files.ledger)
    if decision.defers:
        for framework in FRAMEWORKS:
            framework.avoid_preallocation(record.Edits(new))

    told_by_outer_step = decided.Decided(env).job_and_cap == decided.Decided(new).job_and_cap
    if not (told_elsewhere or told_by_outer_step):
        is_quiet = settings.quiet or request.quiet
        if decision.defers and not is_quiet:
            lines.append(messages.limited_by_slurm(allocation))
        if decision.plan and decision.reason != "other_partition" and not is_quiet:
            lines.append(messages.notice(allocation, decision, decision.plan))
        lines += messages.less_than_asked(allocation, settings.headroom)
        if decision.off_ignored and not decision.reason:
            lines.append(messages.OFF_IGNORED if request.off else messages.LAYERS_KEPT)
    return Outcome(new, decision, lines)
