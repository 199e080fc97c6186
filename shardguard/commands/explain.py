"""`shardguard explain`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from ..layers.apply import Audit, audit
from ..option import TWIN
from ..plan import Gpu, Plan
from ..slurm.allocation import HeldGpu
from ..slurm.listing import Listed
from . import explained_job, exports, live_use
from .exits import FOUND, OK
from .explained_job import REASONS, ExplainedJob
from .live_use import JobUse, OnGpu
from .output import Screen, mib, print_json, table, text

RESTORE = 'the cap is undone for some programs; `eval "$(shardguard explain --exports)"` restores it'


def _gpus(explained: ExplainedJob) -> list[tuple[Gpu, HeldGpu | None]]:
    """Each GPU of the plan, with Slurm's index and type for it where those are known."""
    held = explained.held.gpus if explained.held else []
    if not explained.plan:
        return [(gpu, gpu) for gpu in held]
    return [
        (gpu, held[n] if len(held) == len(explained.plan.gpus) else None)
        for n, gpu in enumerate(explained.plan.gpus)
    ]


def _steps(gpu: Gpu, plan: Plan, workers: int) -> Iterator[tuple[str, str, str]]:
    cap, part = plan.cap(gpu), plan.part(gpu)
    origin = "as --shardguard=procs=N says" if plan.procs_given else "the step's tasks on this GPU"
    origin += f", with {workers} workers each" * (workers > 1)
    processes = f"{gpu.procs} process{'es' * (gpu.procs > 1)}: {origin}"
    if not gpu.memory:
        yield "memory", "unknown", "the admin can set gpu_memory="
        yield "share", f"{100 * gpu.share:g}%", f"{gpu.step} of {gpu.total} shards"
        yield "cap", cap.percent, f"the share over {processes}"
        return
    seen = "; programs see a GPU of this size" * plan.view
    yield "memory", mib(gpu.memory), ""
    if gpu.job != gpu.step:
        yield "job's budget", mib(gpu.job_budget), f"{gpu.job} of {gpu.total} shards"
    yield "share", mib(gpu.step_budget), f"{gpu.step} of {gpu.total} shards{seen}"
    if plan.reserve:
        yield (
            "CUDA's total",
            mib(plan.visible_total(gpu)),
            "the share less room for a context and its libraries",
        )
    yield "part", mib(part), f"the share over {processes}"
    halved = " (at most half of the part)" if part - plan.headroom != cap.size else ""
    yield "headroom", mib(part - (cap.size or 0)), f"kept back for the CUDA context{halved}"
    yield "cap", mib(cap.size), f"for each process; the fraction {cap.text} of the real GPU"


def _read_use(explained: ExplainedJob) -> JobUse:
    site, node = explained.site, explained.node
    use = JobUse(explained.listed or Listed(explained.job_id, "", "RUNNING", os.getuid(), node), [node])
    if explained.reason == "not_enabled":
        use.problems[node] = REASONS["not_enabled"]
    elif _gpus(explained):
        here = site.find_node(None, explained.settings, ask=False)
        live_use.read(site, [use], here, in_job=explained.is_inside)
    return use


def _use_of(use: JobUse, gpu: Gpu, known: HeldGpu | None) -> OnGpu | None:
    found = (one for on_node in use.gpus.values() for one in on_node)
    return next(
        (o for o in found if (o.uuid == gpu.uuid if gpu.uuid else known and o.index == known.index)), None
    )


def _used(use: JobUse, found: OnGpu | None) -> int | None:
    """A node knows nothing of a job that has neither a step nor a process there."""
    if found:
        return found.used_bytes
    return None if use.problems or any(use.gpus.values()) else 0


def _in_use(use: JobUse, found: OnGpu | None) -> tuple[str, str, str]:
    used = _used(use, found)
    if used is None:
        return "in use", "unknown", next(iter(use.problems.values()), "its node does not list this GPU")
    if not found or not found.pids:
        return "in use", mib(used), "the job has no process on this GPU now"
    count = len(found.pids)
    words = f"now, by the job's {count} process{'es' * (count > 1)}, with CUDA's own memory"
    if found.budget_bytes:
        words += f": {used * 100 // found.budget_bytes}% of the job's budget"
    return "in use", mib(used), words


def _amount(plan: Plan) -> str:
    cap = plan.smallest_cap()
    return mib(cap.size) if cap.size else f"{cap.percent} of the GPU's memory"


def _verdict(explained: ExplainedJob) -> str:
    plan = explained.plan
    if explained.reason:
        would = f" It would be {_amount(plan)} per process." if plan else ""
        return f"No cap: {REASONS[explained.reason]}.{would}"
    if not plan:
        return "The step was capped, but its plan is no longer in the environment."
    more = "`shardguard fit SIZE` tells how to get more."
    return f"The cap is {_amount(plan)} per process (layers: {', '.join(explained.layers)}). {more}"


def _opting_out(explained: ExplainedJob) -> str:
    """Empty where there is no cap, or the site would ignore it."""
    if explained.reason or not explained.settings.allow_off:
        return ""
    if explained.site.plugstack.ours:
        return "To opt out, submit with --shardguard=off."
    return f"To opt out, set {TWIN}=off."


def _print(explained: ExplainedJob, held: list[Audit] | None, use: JobUse) -> None:
    screen, job = Screen(), explained.job
    whose = f" ({job.name}) of {job.user}" if job else ""
    step = f"step {explained.step}" if explained.step else "as a whole"
    screen.say(f"Job {explained.job_id}{whose}, {step}, on {explained.node}", "bold")
    for gpu, known in _gpus(explained):
        name = f"GPU {known.index} {known.type}".strip() if known else f"GPU {gpu.uuid or gpu.id}"
        screen.say()
        screen.say(name if explained.plan else f"{name}: {gpu.step} of {gpu.total} shards")
        steps = [*_steps(gpu, explained.plan, explained.workers)] if explained.plan else []
        steps.append(_in_use(use, _use_of(use, gpu, known)))
        screen.show(table(("", ">", ""), ((f"  {a}", b, c) for a, b, c in steps)))
    screen.say()
    screen.say(_verdict(explained))
    if way_out := _opting_out(explained):
        screen.say(way_out)
    if held:
        screen.say()
        rows = (
            [one.program, ", ".join(one.layers) or text("UNDONE", "bold red"), "; ".join(one.changes)]
            for one in held
        )
        screen.show(table(("IN THIS ENVIRONMENT", "HELD BY", ""), rows))
    for note in explained.notes:
        screen.say(f"shardguard: {note}")


def _as_json(explained: ExplainedJob, held: list[Audit] | None, use: JobUse) -> dict[str, object]:
    plan, job = explained.plan, explained.job

    def entry(gpu: Gpu, known: HeldGpu | None) -> dict[str, object]:
        cap = plan.cap(gpu) if plan else None
        return {
            "index": known and known.index,
            "type": known and known.type,
            "uuid": gpu.uuid or None,
            "memory_bytes": gpu.memory or None,
            "shards_per_gpu": gpu.total,
            "job_shards": gpu.job,
            "step_shards": gpu.step,
            "procs": gpu.procs,
            "budget_bytes": gpu.job_budget or None,
            "cap_bytes": cap and cap.size,
            "fraction": cap and cap.fraction,
            "used_bytes": _used(use, _use_of(use, gpu, known)),
        }

    return {
        "job": explained.job_id,
        "step": explained.step,
        "node": explained.node,
        "user": job and job.user,
        "name": job and job.name,
        "capped": not explained.reason,
        "reason": explained.reason or None,
        "cap_bytes": plan and plan.smallest_cap().size,
        "fraction": plan and plan.smallest_cap().fraction,
        "headroom_bytes": plan and plan.headroom,
        "layers": explained.layers,
        "gpus": [entry(*pair) for pair in _gpus(explained)],
        "undone": None if held is None else any(not one.layers for one in held),
        "programs": held and [vars(one) for one in held],
        "notes": explained.notes,
    }


def run(args: argparse.Namespace) -> int:
    explained = explained_job.find(args, os.environ)
    if args.exports:
        exports.show(explained, args.json)
        return OK
    held = None
    if explained.plan and not explained.reason and explained.is_inside:
        held = audit(exports.callers_environment(), explained.plan, explained.layers, explained.files)
    if plan := explained.plan:  # after the audit, which needs the launch's plan
        explained.plan = plan.changed(
            gpus=[gpu.changed(procs=gpu.procs * explained.workers) for gpu in plan.gpus]
        )
    undone = any(not one.layers for one in held or ())
    explained.notes += [RESTORE] * undone
    use = _read_use(explained)
    if args.json:
        print_json(_as_json(explained, held, use))
    else:
        _print(explained, held, use)
    return FOUND if undone else OK
