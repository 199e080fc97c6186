"""The one decision: a plan for a task, or the reason why it has none."""

from __future__ import annotations

from .fields import Fields
from .layers.apply import suited
from .option import Request
from .plan import RESERVE, Plan
from .settings import Settings, choose_layers
from .sizing.requests import gres_name
from .slurm.allocation import Allocation
from .slurm.job import Job

# The keys appear in slurmd's log and in JSON, where programs read them.
REASONS = {
    "no_shards": "the step holds no shards",
    "slurm_enforces": "Slurm limits the GPU's memory itself",
    "whole_gpu": "the step holds every shard of its GPUs",
    "exempt_user": "the site exempts this user",
    "exempt_account": "the site exempts this account",
    "exempt_qos": "the site exempts this QOS",
    "opted_out": "the user opted out",
    "other_partition": "the site does not enforce caps on this partition",
    "report_mode": "the site only reports what the cap would be",
}
ONLY_REPORTED = ("other_partition", "report_mode")


class Decision(Fields):
    plan: Plan | None  # also where the cap is only reported
    reason: str  # a key of REASONS, or "" where the task is capped
    off_ignored: bool = False
    layers: tuple[str, ...] = ()  # the job's, where it has a plan
    defers: bool = False  # whether the task would be capped if Slurm did not limit it

    def encode(self) -> str:
        """'cap=3584M fraction=0.21875 procs=1 layers=env,python', or 'cap=none reason=opted_out'."""
        fields = {"cap": "none", "reason": self.reason} if self.reason else {}
        if self.plan:
            cap, procs = self.plan.smallest_cap(), max(gpu.procs for gpu in self.plan.gpus)
            fields["would_cap" if self.reason else "cap"] = f"{cap.mib}M" if cap.mib else cap.percent
            fields.update(fraction=cap.text, procs=str(procs), layers=",".join(self.layers))
        if self.plan and self.plan.slices:
            fields["weight"] = ",".join(f"{self.plan.weight(n):g}" for n in range(len(self.plan.gpus)))
        if self.off_ignored:
            fields["off"] = "ignored"
        return " ".join(f"{key}={value}" for key, value in fields.items())


def exemption(job: Job, settings: Settings) -> str:
    if job.user in settings.exempt_users or str(job.uid) in settings.exempt_users:
        return "exempt_user"
    # Slurm keeps these two in lower case, however they were typed.
    if job.account.lower() in map(str.lower, settings.exempt_accounts):
        return "exempt_account"
    if job.qos.lower() in map(str.lower, settings.exempt_qos):
        return "exempt_qos"
    return ""


def _reason(allocation: Allocation, settings: Settings, request: Request) -> str:
    job = allocation.job  # without the controller's word, nobody is exempt
    if not allocation.gpus:
        return "no_shards"
    if allocation.whole:
        return "whole_gpu"
    if job and (exempt := exemption(job, settings)):
        return exempt
    if request.off and settings.allow_off:
        return "opted_out"
    if request.on:
        return ""
    if job and not settings.enforces_on(job.partition):
        return "other_partition"
    return "report_mode" if settings.mode == "report" else ""


def _larger(allocation: Allocation, settings: Settings) -> tuple[str, int, int] | None:
    """The cluster's largest type of GPU with shards, if it is larger than the job's."""
    layouts = sorted(settings.shard_layouts, key=lambda layout: max(layout[1]))
    totals = {name: settings.shards_per_gpu.get(name) or max(counts) for name, counts in layouts}
    sizes = [(size, name) for name, size in settings.gpu_memory.types.items() if name in totals or not totals]
    size, name = max(sizes, default=(0, ""))
    own = allocation.gpus[0]
    if not allocation.gres or size <= own.memory or name == own.type.lower() or gres_name(name) == "shard":
        return None
    # Where the job's own shards have no type, a request cannot name one.
    return name, size, totals.get(name, 0) if ":" in allocation.gres else 0


def judge(allocation: Allocation, settings: Settings, request: Request) -> Decision:
    """The decision without its plan, which takes longer. It has layers only where it would have a plan."""
    reason = _reason(allocation, settings, request)
    if allocation.slurm_enforces:
        return Decision(None, "slurm_enforces", defers=not reason)
    if reason and reason not in ONLY_REPORTED:
        return Decision(None, reason)
    # Adding a layer is always allowed. Dropping one is a way to opt out.
    may_choose = request.layers and settings.allow_off
    chosen = request.layers if may_choose else choose_layers({*settings.layers, *request.layers})
    # Where none suits, the driver layer stays. It does nothing without CUDA, and the notice says so.
    layers = suited(chosen, [gpu.device.is_countable for gpu in allocation.gpus]) or chosen[:1]
    return Decision(None, reason, request.off or request.layers not in ((), chosen), layers)


def decide(allocation: Allocation, settings: Settings, request: Request) -> Decision:
    judged = judge(allocation, settings, request)
    if not (layers := judged.layers):
        return judged
    gpus = [gpu.changed(procs=request.procs or gpu.procs) for gpu in allocation.gpus]
    slices = [gpu.time_slice if gpu.device.is_countable else 0 for gpu in allocation.gpus]
    plan = Plan(
        allocation.step_name,
        settings.headroom,
        request.procs is not None,
        gpus,
        view="view" in layers,
        reserve=RESERVE if "view" in layers else 0,
        quiet=settings.quiet or request.quiet,
        gres=allocation.gres,
        by_size=allocation.asked[1] if allocation.asked else 0,
        larger=_larger(allocation, settings),
        rocm=allocation.is_rocm,
        slices=slices if settings.compute == "share" and "driver" in layers and any(slices) else (),
    )
    return judged.changed(plan=plan)
