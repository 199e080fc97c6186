"""`shardguard explain`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from ..hook import caps
from ..layers.apply import Audit, audit
from ..monitor import job_use
from ..monitor.job_use import JobUse
from ..option import TWIN
from ..plan import VARIABLE, Gpu, Plan
from ..running import exports
from ..running.job import REASONS, Caller, RunningJob
from ..slurm.allocation import HeldGpu
from ..slurm.listing import JobEnded
from ..slurm.site import Site
from .exits import FOUND, OK
from .output import Screen, mib, print_json, table, text

RESTORE = 'the cap is undone for some programs; `eval "$(shardguard explain --exports)"` restores it'


def _gpus(job: RunningJob) -> list[tuple[Gpu, HeldGpu | None]]:
    """Each GPU of the plan, with Slurm's index and type for it where those are known."""
    held = job.held.gpus
    gpus = job.plan.gpus if job.plan else held
    return [(gpu, held[n] if len(held) == len(gpus) else None) for n, gpu in enumerate(gpus)]


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"


def _stages(gpu: Gpu, plan: Plan, workers: int) -> Iterator[tuple[str, str, str]]:
    cap, part = plan.cap(gpu), plan.part(gpu)
    origin = "as --shardguard=procs=N says" if plan.procs_given else "the step's tasks on this GPU"
    each = f", with {workers} workers each" if workers > 1 else ""
    processes = f"{_processes(gpu.procs)}: {origin}{each}"
    if not gpu.memory:
        yield "memory", "unknown", "the admin can set gpu_memory="
        yield "share", f"{100 * gpu.share:g}%", f"{gpu.step} of {gpu.total} shards"
        yield "cap", cap.percent, f"the share over {processes}"
        return
    seen = "; programs see a GPU of this size" if plan.view else ""
    yield "memory", mib(gpu.memory), ""
    if gpu.job != gpu.step:
        yield "job's budget", mib(gpu.job_budget), f"{gpu.job} of {gpu.total} shards"
    yield "share", mib(gpu.step_budget), f"{gpu.step} of {gpu.total} shards{seen}"
    if plan.reserve:
        room = "the share less room for a context and its libraries"
        yield "CUDA's total", mib(plan.visible_total(gpu)), room
    yield "part", mib(part), f"the share over {processes}"
    halved = " (at most half of the part)" if part - plan.headroom != cap.size else ""
    yield "headroom", mib(part - (cap.size or 0)), f"kept back for the CUDA context{halved}"
    yield "cap", mib(cap.size), f"for each process; the fraction {cap.text} of the real GPU"


def _in_use(use: JobUse, gpu: Gpu, known: HeldGpu | None) -> tuple[int | None, str]:
    """What the job holds of the GPU now, and a remark on that."""
    listed = use.gpus.get(use.nodes[0], [])
    key, value = ("uuid", gpu.uuid) if gpu.uuid else ("index", known.index if known else -1)
    found = next((one for one in listed if one[key] == value), None)
    # A node knows nothing of a job that has neither a step nor a process there.
    used = found["used_bytes"] if found else None if use.problems or listed else 0
    if used is None:
        return None, use.problems.get(use.nodes[0], "its node does not list this GPU")
    if not found or not found["pids"]:
        return used, "the job has no process on this GPU now"
    part = f": {used * 100 // found['budget_bytes']}% of the job's budget" if found["budget_bytes"] else ""
    return used, f"now, by the job's {_processes(len(found['pids']))}, with CUDA's own memory{part}"


def _verdict(job: RunningJob) -> Iterator[str]:
    cap = job.plan.smallest_cap() if job.plan else None
    amount = cap and (mib(cap.size) if cap.size else f"{cap.percent} of the GPU's memory")
    if job.reason:
        yield f"No cap: {REASONS[job.reason]}." + (f" It would be {amount} per process." if cap else "")
    elif cap:
        more = "`shardguard fit SIZE` tells how to get more."
        yield f"The cap is {amount} per process (layers: {', '.join(job.layers)}). {more}"
    else:
        yield "The step was capped, but its plan is no longer in the environment."
    if not job.reason and job.settings.allow_off:
        way = "submit with --shardguard=off" if job.site.plugstack.ours else f"set {TWIN}=off"
        yield f"To opt out, {way}."


def _print(job: RunningJob, workers: int, audits: list[Audit] | None, use: JobUse) -> None:
    screen = Screen()
    whose = f" ({job.record.name}) of {job.record.user}" if job.record else ""
    step = f"step {job.step}" if job.step else "as a whole"
    screen.say(f"Job {job.id}{whose}, {step}, on {job.node}", "bold")
    for position, (gpu, known) in enumerate(_gpus(job)):
        name = f"GPU {known.index} {known.type}".strip() if known else f"GPU {gpu.uuid or gpu.id}"
        screen.say()
        screen.say(name if job.plan else f"{name}: {gpu.step} of {gpu.total} shards")
        stages = [*_stages(gpu, job.plan, workers)] if job.plan else []
        if job.plan and (weight := job.plan.weight(position)):
            divided = f"the job's contexts divide a time slice of {job.plan.slices[position]} microseconds"
            stages.append(("compute weight", f"{weight:g}", f"while the GPU is busy; {divided}"))
        used, remark = _in_use(use, gpu, known)
        stages.append(("in use", "unknown" if used is None else mib(used), remark))
        screen.show(table(("", ">", ""), ((f"  {a}", b, c) for a, b, c in stages)))
    screen.say()
    for line in _verdict(job):
        screen.say(line)
    if audits:
        screen.say()
        rows = (
            [one.program, ", ".join(one.layers) or text("UNDONE", "bold red"), "; ".join(one.changes)]
            for one in audits
        )
        screen.show(table(("IN THIS ENVIRONMENT", "HELD BY", ""), rows))
    for note in job.notes:
        screen.say(f"shardguard: {note}")


def _as_json(job: RunningJob, audits: list[Audit] | None, use: JobUse) -> dict[str, object]:
    plan = job.plan

    def entry(position: int, gpu: Gpu, known: HeldGpu | None) -> dict[str, object]:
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
            "compute_weight": (plan and plan.weight(position)) or None,
            "used_bytes": _in_use(use, gpu, known)[0],
        }

    return {
        "job": job.id,
        "step": job.step,
        "node": job.node,
        "user": job.record and job.record.user,
        "name": job.record and job.record.name,
        "capped": not job.reason,
        "reason": job.reason or None,
        "cap_bytes": plan and plan.smallest_cap().size,
        "fraction": plan and plan.smallest_cap().fraction,
        "headroom_bytes": plan and plan.headroom,
        "layers": job.layers,
        "gpus": [entry(position, *pair) for position, pair in enumerate(_gpus(job))],
        "undone": None if audits is None else any(not one.layers for one in audits),
        "programs": audits and [vars(one) for one in audits],
        "notes": job.notes,
    }


def run(args: argparse.Namespace) -> int:
    site, env = Site(args.plugstack, args.timeout), exports.callers_environment()
    try:
        job = Caller(site).find(args.job, args.node, os.environ, only_here=False)
    except JobEnded:
        if args.exports or not (args.job and site.conf and site.conf.has_slurmdbd):
            raise
        from . import usage  # which a running job does not need

        return usage.run(args)
    if args.exports:
        changes = exports.variables(job, env)
        if args.json:
            print_json({"job": job.id, "variables": changes, "notes": job.notes})
        else:
            exports.print_lines(changes, job)
        return OK
    is_inside = bool(job.step) or job.has_caller or (not args.job and VARIABLE in env)
    audits, workers, use = None, 1, JobUse(job.listed, [job.node])
    if job.plan and not job.reason and is_inside:
        audits = audit(env, job.plan, job.layers, job.files())
    if job.plan and job.step and "python" in job.layers:  # a launcher's workers divide their task's part
        workers = caps.workers(job.plan, os.environ)
        job.plan = job.plan.changed(gpus=[gpu.changed(procs=gpu.procs * workers) for gpu in job.plan.gpus])
    if undone := any(not one.layers for one in audits or ()):
        job.notes.append(RESTORE)
    if not site.plugstack.ours:
        use.problems[job.node] = REASONS["not_enabled"]
    elif _gpus(job):
        job_use.read(site, [use], in_job=is_inside)
    if args.json:
        print_json(_as_json(job, audits, use))
    else:
        _print(job, workers, audits, use)
    return FOUND if undone else OK
