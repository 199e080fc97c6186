"""A run as the note in its SystemComment tells it. That is exact, so it comes before any samples. Pure."""

from __future__ import annotations

import functools

from ..option import MOST_PROCS
from ..sizing import receipt
from ..slurm.sacct import JobRow
from ..state.account import Account
from .cards import Cards
from .run import IDLE, Load, Peak, Run, judged

# An account's doubts, as keys of run.DOUBTS. Any other, also of a later release, is "partly_read".
DOUBTS = {"partial_step": "step_shards", "sized_itself": "fills"}


def lacks_a_line(job: JobRow) -> bool:
    """Each node that ran a step adds its own line to the note."""
    widest = max((step.node_count for step in job.steps if step.name != "extern"), default=1)
    return len({one.node for one in job.accounts}) < widest


def _reading(account: Account, has_all_nodes: bool) -> Peak | None:
    if not account.peak and not account.refused:
        return Peak(0, doubt=IDLE) if account.used == "no" and has_all_nodes else None
    doubts = {
        "ran_into_cap": account.refused,
        "partly_read": not has_all_nodes,
        **{DOUBTS.get(doubt, "partly_read"): True for doubt in sorted(account.doubts - {"unfinished"})},
        "ended_early": not account.is_whole,
    }
    procs = min(account.gpu.procs, MOST_PROCS)  # each gets an equal part, which must hold the largest
    loads = Load(account.peak, procs), Load(max(account.peak, account.shared_peak * procs), procs)
    return Peak(account.peak, *loads, next((key for key, holds in doubts.items() if holds), ""))


def run_of(job: JobRow, cards: Cards) -> Run:
    account = functools.reduce(Account.joined, job.accounts)
    sizes = {(one.type, one.total, one.memory) for one in job.accounts if 0 < one.shards <= one.total}
    kind = cards.as_measured(*sizes.pop()) if len(sizes) == 1 else None if account.peak else cards.of(job)
    has_all_nodes = len({one.node for one in job.accounts}) >= job.node_count
    run = judged(job, kind, _reading(account, has_all_nodes), account.gpus or 1, cards.settings)
    if not account.refused:
        return run._replace(refused=False if has_all_nodes and not account.may_hide_refusal else None)
    shards = max(receipt.needed_shards(account) or 0, run.at_least or 0, run.shards + 1)
    at_least = shards if kind and shards <= kind.shards else None
    return run._replace(refused=True, needed=account.need or None, at_least=at_least)
