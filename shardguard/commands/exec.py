"""`shardguard exec`."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from ..errors import ShareError
from ..text import quote
from . import explained_job, exports
from .exits import CANNOT_RUN, NOT_FOUND


def run(args: argparse.Namespace) -> int:
    env = exports.callers_environment()
    explained = explained_job.find(args, env, on_this_node=True)
    if explained.job and explained.job.uid != os.getuid():
        raise ShareError(f"job {explained.job_id} is not yours; `squeue --me` shows those that are")
    if explained.host_job not in (0, explained.job_id):
        explained.notes.append(
            f"this process is in job {explained.host_job}, against whose budget its memory counts; "
            f"`srun --overlap --jobid={explained.job_id}` starts one in job {explained.job_id}"
        )
    for name, value in exports.where_capped(explained, env).items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    exports.print_notes(explained)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(args.program[0], args.program, env)
    except (OSError, ValueError) as error:  # the latter for an empty name
        cause = getattr(error, "strerror", "it has no name")
        print(f"shardguard: cannot run {quote(args.program[0])}: {cause}", file=sys.stderr)
        return NOT_FOUND if isinstance(error, (FileNotFoundError, ValueError)) else CANNOT_RUN
