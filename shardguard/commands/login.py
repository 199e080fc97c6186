"""`shardguard login`, which packaging/shardguard-login.sh runs at the start of an adopted ssh login."""

from __future__ import annotations

import argparse

from ..errors import ShardguardError
from . import explained_job, exports
from .exits import OK


def run(args: argparse.Namespace) -> int:
    env = exports.callers_environment()
    try:
        explained = explained_job.of_login(args)
        changes = exports.where_capped(explained, env) if explained else {}
    except ShardguardError as error:
        advice = 'if its job has shards, run `eval "$(shardguard login)"`'
        raise ShardguardError(f"this login has no GPU memory cap: {error}; {advice}") from None
    if explained and changes:
        exports.print_lines(changes)
        exports.print_notes(explained)
    return OK
