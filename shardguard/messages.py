"""The user's notice and the admin's log line."""

from __future__ import annotations

from .layers.apply import coverage
from .sizes import describe
from .text import word

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .allocation import Allocation, HeldGpu
    from .budget import Decision
    from .layers.layer import Coverage
    from .plan import Plan
    from .settings import Settings

OFF_IGNORED = "this site ignores --shardguard=off (allow_off=no)"
LAYERS_KEPT = "this site does not let a job drop a layer (allow_off=no)"


def _amount(size: int | None, fraction: float, whole: str = "the GPU's memory") -> str:
    return describe(size) if size else f"{fraction * 100:.4g}% of {whole}"


def _article(size: str) -> str:
    return "an" if size.startswith("8") or size.split(" ")[0].split(".")[0] in ("11", "18") else "a"


def _holding(gpu: HeldGpu) -> str:
    """'1 of 4 shards of a 16 GiB a100'."""
    size = f"{describe(gpu.memory)} " if gpu.memory else ""
    name = word(gpu.type) if gpu.type else "GPU"
    return f"{gpu.step} of {gpu.total} shards of {_article(size) if size else 'one'} {size}{name}"


def _holdings(gpus: list[HeldGpu]) -> str:
    """Like GPUs are named once: '1 of 4 shards of a 16 GiB a100, on each of 4 GPUs'."""
    phrases = list(map(_holding, gpus))
    counts = {phrase: phrases.count(phrase) for phrase in phrases}
    kinds = [phrase + f", on each of {count} GPUs" * (count > 1) for phrase, count in counts.items()]
    return "the least of " * (len(kinds) > 1) + " and ".join(kinds)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _limits(plan: Plan, covered: Coverage, may: str, see: str) -> str:
    """What the layers in use really hold. Where GPUs differ, it gives the smallest limit."""
    cap = plan.smallest_cap()
    least = min(plan.gpus, key=lambda gpu: gpu.step_budget or gpu.share)
    together = _amount(least.step_budget, least.share)
    amount = _amount(cap.size, cap.fraction, "that") if plan.view else _amount(cap.size, cap.fraction)
    limits = f"{_listed(covered.per_process)} {may} {amount} per process" if covered.per_process else ""
    if covered.sees_budget:
        card = f"{_article(together)} {together} GPU" if least.memory else f"{together} as the whole GPU"
        return "; ".join(filter(None, (f"{covered.together} {see} {card}, and share it", limits)))
    if not limits:
        return f"{covered.together} {may} {together} together"
    return f"{limits}, and all {covered.together} {together} together" if covered.together else limits


def notice(
    allocation: Allocation,
    decision: Decision,
    plan: Plan,
    settings: Settings,
    spelling: str,
    ignored: str = OFF_IGNORED,
) -> str:
    source = _holdings(allocation.gpus)
    procs = max(gpu.procs for gpu in plan.gpus)
    covered = coverage(settings.layers)
    if procs > 1 and covered.per_process:
        source += f", divided among {procs} processes; {spelling}procs=N changes that"
    countable = [gpu.device.is_countable for gpu in allocation.gpus]
    if not any(countable) and not covered.per_process:
        return f"nothing is capped, since the driver layer needs NVIDIA's Linux driver ({source})"
    if not all(countable):
        source += "; other programs are held only with NVIDIA's Linux driver"
    if decision.reason:
        limits = _limits(plan, covered, "would be held to", "would see")
        return f"report mode, nothing is capped yet: {limits} ({source})"
    line = f"{_limits(plan, covered, 'may use', 'see')} ({source})"
    if decision.off_ignored:
        return f"{line}; {ignored}"
    line += "; for more, ask for more shards"
    return f"{line}, or opt out with {spelling}off" if settings.allow_off else line


def limited_by_slurm(allocation: Allocation) -> str:
    least = min(allocation.gpus, key=lambda gpu: gpu.step_budget or gpu.share)
    source = "the least of " * (len(allocation.gpus) > 1) + " and ".join(map(_holding, allocation.gpus))
    amount = _amount(least.step_budget, least.share)
    return f"Slurm lets all programs use {amount} together ({source}); for more, ask for more shards"


def outcome(decision: Decision, settings: Settings) -> str:
    """'cap=3584M fraction=0.21875 procs=1 layers=env,python', or 'cap=none reason=opted_out'."""
    return decision.summary(settings).encode()


def log_line(allocation: Allocation, decision: Decision, settings: Settings, user: str) -> str:
    step, gpus = allocation.step, allocation.gpus
    assert step
    shards = ",".join(f"{gpu.step}/{gpu.total}" for gpu in gpus) or "0"
    line = f"job={step.job_id} step={step.name} user={word(user)} shards={shards}"
    if gpus:
        line += " gpus=" + ",".join(str(gpu.index) for gpu in gpus)
    return f"{line} {outcome(decision, settings)}" + ("" if allocation.job else " controller=silent")
