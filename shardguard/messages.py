"""The user's notice and the admin's log line."""

from .budget import Decision
from .plan import Plan
from .settings import WITHOUT_LIBRARY
from .sizes import describe
from .sizing.advice import room
from .slurm import gres
from .slurm.allocation import Allocation, HeldGpu
from .slurm.job import Step
from .text import word

OFF_IGNORED = "this site ignores --shardguard=off (allow_off=no)"
LAYERS_KEPT = "this site does not let a job drop a layer (allow_off=no)"
LONGEST_NOTICE = 100 - len("shardguard: ")


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.4g}%"


def _card(gpu: HeldGpu) -> str:
    """'a 16 GiB a100', or 'one a100' where its size is unknown."""
    name = word(gpu.type) if gpu.type else "GPU"
    if not gpu.memory:
        return f"one {name}"
    size = describe(gpu.memory)
    starts_with_vowel = size.startswith("8") or size.split(" ")[0].split(".")[0] in ("11", "18")
    return f"{'an' if starts_with_vowel else 'a'} {size} {name}"


def _job_gpu_count(allocation: Allocation) -> int:
    """On this node; 0 where the controller has not told."""
    job = allocation.job
    return len(gres.job_shards(job.detail)) if job and not job.resized else 0


def _holder(allocation: Allocation) -> str:
    """'job' only where the step is known to hold all of the job's shards on these GPUs."""
    if not allocation.step or allocation.step.is_whole_job:
        return "job"
    is_all = _job_gpu_count(allocation) and all(gpu.step == gpu.job for gpu in allocation.gpus)
    return "job" if is_all else "step"


def _where(allocation: Allocation) -> str:
    """What follows the amount. It names the place where the job has other GPUs too."""
    gpus, job = allocation.gpus, allocation.job
    if len(gpus) > 1:
        return f"on each of {len(gpus)} GPUs"
    if _job_gpu_count(allocation) > 1:
        return f"on GPU {gpus[0].index}"
    memory = "of GPU memory" if gpus[0].memory else "of the GPU's memory"
    if not job or job.nodes <= 1:
        return memory
    return f"{memory} per node" if job.uniform and _holder(allocation) == "job" else f"{memory} on this node"


def _sentence(allocation: Allocation, verb: str, each: str = "", start: str = "", end: str = "") -> str:
    """'this job has 4 GiB of GPU memory (1 of 4 shards of a 16 GiB a100)'. `each` is one process's cap.

    It leaves out the card where the line would be too long, and the shards too where the GPUs differ.
    """
    gpus = allocation.gpus
    has_sizes = all(gpu.memory for gpu in gpus)
    least = min(gpus, key=lambda gpu: gpu.step_budget if has_sizes else gpu.share)
    amounts = [describe(gpu.step_budget) if has_sizes else _percent(gpu.share) for gpu in (least, *gpus)]
    amount = amounts[0] if len(set(amounts)) == 1 else f"at least {amounts[0]}"
    line = f"{start}this {_holder(allocation)} {verb} {amount} {_where(allocation)}"
    if each and each != amounts[0]:
        line += f", {each} per process"
    if len({(gpu.step, gpu.total, _card(gpu)) for gpu in gpus}) > 1:
        return line + end
    shards = f"{least.step} of {least.total} shards"
    whole = f"{line} ({shards} of {_card(least)}){end}"
    return whole if len(whole) <= LONGEST_NOTICE else f"{line} ({shards}){end}"


def notice(allocation: Allocation, decision: Decision, plan: Plan) -> str:
    """What the job has."""
    is_each_capped = any(name in WITHOUT_LIBRARY for name in decision.layers)
    countable = [gpu.device.is_countable for gpu in allocation.gpus]
    if not any(countable) and not is_each_capped:
        return "nothing is capped, since the driver layer needs NVIDIA's Linux driver"
    # One process's cap is news where it is a part of the budget, or all that the layers enforce.
    is_held_together = all(countable) and any(name not in WITHOUT_LIBRARY for name in decision.layers)
    is_divided = any(gpu.procs > 1 for gpu in plan.gpus)
    size = plan.smallest_cap().size
    cap = describe(size) if size else _percent(min(gpu.share / gpu.procs for gpu in plan.gpus))
    each = cap if is_each_capped and (is_divided or not is_held_together) else ""
    if decision.reason:
        return _sentence(allocation, "would get", each, start="report mode: ")
    return _sentence(allocation, "has", each)


def less_than_asked(allocation: Allocation, headroom: int) -> list[str]:
    """The submitting machine knows the GPUs only from Slurm and the plugstack line, which can be wrong."""
    size, procs = allocation.asked or (0, 1)
    sized = [gpu for gpu in allocation.gpus if size and gpu.memory]
    caps = [room(gpu.changed(procs=procs), gpu.step, headroom) for gpu in sized]
    if min(caps, default=size) >= size:
        return []
    return [
        f"--shard-mem asked for {describe(size)}, but this GPU gives only {describe(min(caps))}; "
        "the admin should lower gpu_memory=, or run `shardguard setup`"
    ]


def limited_by_slurm(allocation: Allocation) -> str:
    return _sentence(allocation, "has", end="; Slurm limits it")


def without_ledger(step: Step, cause: str) -> str:
    """In the form of the faults that spank/task.c reports."""
    return f"job={step.job_id} step={step.name} error: {cause}; each process is capped by itself"


def log_line(allocation: Allocation, decision: Decision, user: str) -> str:
    step, gpus = allocation.step, allocation.gpus
    assert step
    shards = ",".join(f"{gpu.step}/{gpu.total}" for gpu in gpus) or "0"
    line = f"job={step.job_id} step={step.name} user={word(user)} shards={shards}"
    if gpus:
        line += " gpus=" + ",".join(str(gpu.index) for gpu in gpus)
    return f"{line} {decision.encode()}" + ("" if allocation.job else " controller=silent")
