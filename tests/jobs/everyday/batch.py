"""Runs a row's script with real `sbatch`, in a folder of its own."""

import re
import shlex
import shutil
import tempfile
import time
from pathlib import Path

from tests.jobs.frameworks import probe

PROGRAMS = Path(__file__).with_name("programs")
TIMEOUT = 600  # seconds
OFF = "--shardguard=off"
# transformers would otherwise fetch kernels from its hub, and vLLM report its use.
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "VLLM_NO_USAGE_STATS": "1"}


def job_folder(cluster, python):
    """A copy of the programs, whose bin/python starts that interpreter."""
    folder = Path(tempfile.mkdtemp(dir=cluster.work))
    for path in (*PROGRAMS.glob("*.py"), probe.__file__):
        shutil.copy(path, folder)
    (folder / "bin").mkdir()
    (folder / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(python)} "$@"\n')
    for path in folder.rglob("*"):
        path.chmod(0o755)
    folder.chmod(0o777)
    return folder


def submit(cluster, row, folder, opted_out, env, programs=()):
    """The script's exit status and output. `programs` are folders for the front of PATH."""
    (folder / "job.sh").write_text(f"#!/bin/bash\n#SBATCH --gres=shard:1\n{row.script}\n")
    (folder / "job.sh").chmod(0o755)
    path = ":".join(map(str, [folder / "bin", *programs, cluster.environment()["PATH"]]))
    env = {**OFFLINE, "PATH": path, "HOME": str(folder), "PWD": str(folder), **env}
    flags = [OFF] if opted_out else []
    submitted = cluster.run("sbatch", "--parsable", "-o", "job.out", *flags, "job.sh", env=env, cwd=folder)
    assert submitted.returncode == 0, submitted.stderr
    job, deadline = submitted.stdout.strip(), time.monotonic() + TIMEOUT
    while cluster.run("squeue", "-h", "-j", job).stdout:
        if time.monotonic() > deadline:
            cluster.cancel(job)
            raise TimeoutError((folder / "job.out").read_text(errors="replace"))
        time.sleep(0.25)
    status, signal = re.search(
        r" ExitCode=(\d+):(\d+)", cluster.run("scontrol", "show", "job", job).stdout
    ).groups()
    return int(status) or -int(signal), (folder / "job.out").read_text(errors="replace")
