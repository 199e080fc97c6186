"""Runs a short command on the nodes of a running job, as a step beside the job's own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..option import TWIN
from .command import outside_job, run
from .listing import Listed

MARK = "shardguard-output-of"
# It always succeeds, so that the job's record has no failed step.
SCRIPT = f'output=$("$@" 2>&1); printf "{MARK} %s %s\\n" "$SLURMD_NODENAME" "$output"'
FLAGS = "--overlap --cpus-per-task=1 --cpu-bind=none --mpi=none --chdir=/ --input=none --label --quiet"
STEP_NAME = "shardguard-status"


def parse(output: str) -> dict[str, str]:
    """By node, from srun's labelled lines. Those before the mark are a task prolog's.

    srun also breaks a long line, so the line breaks are left out.
    """
    tasks: dict[str, str] = {}
    for task, line in re.findall(r"^ *(\d+): (.*)", output, re.MULTILINE):
        tasks[task] = tasks.get(task, "") + line
    found = (re.search(rf"{MARK} (\S+) (.*)", text) for text in tasks.values())
    return {match[1]: match[2] for match in found if match}


def outputs(job: Listed, nodes: Sequence[str], command: Sequence[str], timeout: float) -> dict[str, str]:
    """What the command printed on each node. The step may wait `timeout` for Slurm, and the command twice."""
    env = {**outside_job(), TWIN: "quiet"}  # the caller's might be `off`, which would opt the job out
    leader, _, part = job.label.partition("+")  # Slurm takes no other id for a heterogeneous job
    flags = [f"--jobid={leader}", f"--het-group={part}"] if part else [f"--jobid={job.id}"]
    flags += [f"--job-name={STEP_NAME}", f"--immediate={timeout + 1:.0f}", *FLAGS.split()]
    flags += [f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}"]
    script = ("/bin/sh", "-c", SCRIPT, "sh", *command)
    return parse(run(3 * timeout, "srun", *flags, *script, env=env))
