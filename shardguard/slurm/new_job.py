"""Has srun start a short job of its own, from a login node or from inside another job."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from ..errors import SlurmError
from . import command, overlap

# Inside a job, the rest of Slurm's variables would make srun start a step of that job.
KEPT = (*overlap.KEPT, "SLURM_ACCOUNT", "SLURM_QOS", "SLURM_RESERVATION")
ONE_TASK = ("--nodes=1", "--ntasks=1", "--chdir=/")


def environment() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if k in KEPT or not k.startswith(overlap.DROPPED)}


@contextlib.contextmanager
def output(
    name: str, arguments: Sequence[str], variables: Mapping[str, str], timeout: float
) -> Iterator[Iterator[str]]:
    """The lines of srun and of its task, as they come. Leaving early cancels the job, queued or running."""
    name += "-" + os.urandom(3).hex()  # srun tells the id only of a job that has to wait
    env = environment()
    with subprocess.Popen(
        [command.program("srun") or "srun", f"--job-name={name}", *ONE_TASK, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="surrogateescape",
        env={**env, **variables},
    ) as srun:
        try:
            assert srun.stdout
            yield srun.stdout
        except BaseException:
            srun.kill()
            with contextlib.suppress(SlurmError):
                command.run(timeout, "scancel", f"--name={name}", f"--user={os.getuid()}", env=env)
            raise
