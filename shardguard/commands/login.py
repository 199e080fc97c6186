"""`shardguard login`, which packaging/shardguard-login.sh runs at the start of an adopted ssh login."""

from __future__ import annotations

import argparse

from ..errors import ShardguardError
from ..running import exports
from ..running.job import Caller
from ..slurm.site import Site
from .exits import OK


def _print_cap(site: Site, given_node: str | None) -> None:
    if not site.plugstack.ours:
        return
    node = site.node(given_node, site.settings())
    caller, inventory = Caller(site, node), site.inventory(node, site.settings())
    if caller.job_id and (not inventory or any(device.shards for device in inventory.devices)):
        job = caller.job_here(caller.job_id)
        if changes := exports.where_capped(job, exports.callers_environment()):
            exports.print_lines(changes, job)


def run(args: argparse.Namespace) -> int:
    try:
        _print_cap(Site(args.plugstack, args.timeout), args.node)
    except ShardguardError as error:
        advice = 'if its job has shards, run `eval "$(shardguard login)"`'
        raise ShardguardError(f"this login has no GPU memory cap: {error}; {advice}") from None
    return OK
