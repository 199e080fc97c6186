"""`shardguard exec`."""

import argparse
import os
import signal
import sys

from ..errors import ShareError
from ..running import exports
from ..running.job import Caller
from ..slurm.site import Site
from ..text import quote
from .exits import CANNOT_RUN, NOT_FOUND


def run(args: argparse.Namespace) -> int:
    env = exports.callers_environment()
    caller = Caller(Site(args.plugstack, args.timeout), args.node)
    job = caller.find(args.job, args.node, env, only_here=True)
    if job.record and job.record.uid != os.getuid():
        raise ShareError(f"job {job.id} is not yours; `squeue --me` shows those that are")
    if caller.job_id not in (0, job.id):
        job.notes.append(
            f"this process is in job {caller.job_id}, against whose budget its memory counts; "
            f"`srun --overlap --jobid={job.id}` starts one in job {job.id}"
        )
    changed = {**env, **exports.where_capped(job, env)}
    env = {name: value for name, value in changed.items() if value is not None}
    exports.print_notes(job)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(args.program[0], args.program, env)
    except (OSError, ValueError) as error:  # the latter for an empty name
        cause = getattr(error, "strerror", "it has no name")
        print(f"shardguard: cannot run {quote(args.program[0])}: {cause}", file=sys.stderr)
        return NOT_FOUND if isinstance(error, (FileNotFoundError, ValueError)) else CANNOT_RUN
