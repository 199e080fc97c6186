"""`--shardguard=grow`: requeue a batch job that has failed at its cap, with more shards. As the job's user.

slurmstepd waits for this, so the controller never sees the job fail, and dependents go on waiting.
Slurm changes GRES only while a job is pending. So there are three requests, and none holds the job:

1. Append a mark to the job's comment. A run that finds the mark of its own shards does not grow,
   so a fault or a refusal after this point costs one more run at most.
2. Requeue. Slurm keeps the job from starting for a credential's lifetime, by default two minutes.
3. Change the GRES, and take the mark away.

Among unlike GPUs, two more requests name the type. A fault between those two leaves the job without GRES.
One request cannot do it: Slurm skips a count of 0, and never schedules shards that wait in `tres_per_job`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]

from ..errors import ShardguardError, SlurmError
from ..sizes import describe
from ..sizing.receipt import needed_shards
from ..slurm import api, gres
from ..state.job_state import attempt
from . import query, telling

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..state.account import Account
    from .facts import Facts

# What scancel, --signal and the kernel's OOM killer send. A program that lacks GPU memory exits or crashes.
SENT = (_signal.SIGHUP, _signal.SIGINT, _signal.SIGKILL, _signal.SIGTERM, _signal.SIGUSR1, _signal.SIGUSR2)


def next_shards(account: Account, size: int, allowed: int, restarts: int) -> int:
    """The need is only a lower bound. So a second run gets halfway by ratio, and a third gets the most."""
    held, needed = account.shards, needed_shards(account) or 0
    most, limit = min(
        (account.total, "the whole GPU"),
        (size * account.total // account.memory, f"grow={describe(size)}"),
        (allowed, f"the limit of its QOS or account (shard:{allowed})"),
        key=lambda bound: bound[0],
    )
    if "partial_step" in account.doubts and needed <= held:
        raise ShardguardError("the step that ran out had only a part of its shards")
    if max(needed, held + 1) > most:
        raise ShardguardError(f"it needs more than {limit}")
    if restarts and held > 1:  # with one shard, it was restarted for another reason
        return most
    return min(max(needed, 2 * held, int((held * most) ** 0.5)), most)


def _requeue(facts: Facts, account: Account, size: int, say: Callable[[str], None]) -> None:
    if not facts.may_grow:
        raise ShardguardError("only a batch script's job can")
    slurm, job_id = api.Api(query.load_bindings(), facts.node), facts.step.job_id
    job, mark = slurm.running(job_id), f" shardguard:grow-from={account.shards}"
    if not job:
        return
    request, comment = slurm.text(job.tres_per_node), slurm.text(job.comment)
    if not job.requeue:
        raise ShardguardError("it may not be requeued; submit it with --requeue")
    if comment.endswith(mark):
        raise ShardguardError("its last requeue gave it no more shards")
    held = [list(gres.job_shards(detail).values()) for detail in slurm.details(job)]
    kinds = {(gpu.type, gpu.total) for gpus in held for gpu in gpus}
    if not account.memory or len(kinds) != 1 or any(len(gpus) != 1 for gpus in held):
        raise ShardguardError("that takes one GPU on each node, of one type and a known size")
    held_type, _ = kinds.pop()
    shards = next_shards(account, size, slurm.shard_limit(job, held_type), job.restart_cnt)
    plain = typed = gres.with_shards(request, shards)
    if held_type and slurm.has_unlike_shards():  # another type's shards may be smaller
        typed = gres.with_shards(request, shards, held_type)

    slurm.update(job_id, "change it", comment=comment + mark)
    say(f"requeueing this job with {shards} shards ({describe(shards * account.memory // account.total)})")
    try:
        slurm.requeue(job_id)
    except SlurmError as error:  # a request that has timed out may yet take effect
        say(str(error))
    slurm.update(job_id, "change its shards", tres_per_node=plain, comment=comment)
    try:
        for request in ("", typed) if typed != plain else ():  # Slurm adds a type only to a cleared request
            slurm.update(job_id, "name its type of GPU", tres_per_node=request)
    except SlurmError as error:
        slurm.update(job_id, "restore its GRES", tres_per_node=plain)
        say(str(error))


def grow(facts: Facts, account: Account, output: int, nodes: int) -> None:
    def say(line: str) -> None:
        attempt(telling.say, facts, output, line)  # a full disk must not stop the requests halfway

    signal = facts.status & 127 or (facts.status >> 8) - 128  # a shell reports a child's as 128 + N
    if facts.request.grow is None or not facts.status or account.end != "failed" or signal in SENT:
        return
    _signal.signal(_signal.SIGTERM, _signal.SIG_IGN)  # the requeue signals the step
    try:
        if account.stopped:
            _requeue(facts, account, facts.request.grow, say)
        elif account.may_hide_refusal:
            raise ShardguardError("only the driver layer tells a failure at the cap, and it missed a program")
        elif nodes > 1 and facts.may_grow:
            raise ShardguardError("only its first node counts, and it did not fail at its cap there")
    except ShardguardError as error:
        say(f"this job cannot grow: {error}")
