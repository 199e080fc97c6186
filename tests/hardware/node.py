"""Batch scripts on the sandbox's shards of a real card, beside other checks' jobs."""

import functools
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardguard.slurm import processes
from tests.hardware import machine
from tests.jobs.everyday import batch
from tests.jobs.everyday.outcomes import Card, Run, check, finished

INTERVAL = 0.1  # seconds between readings; each program keeps its memory for longer
# A control would otherwise take most of the card at its start.
ON_DEMAND = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def _belongs(pid, mark):
    """By its own variables, as a daemon that the job left, or by an ancestor's, as in a container."""
    while pid > 1:
        if mark in processes.read(pid, "environ", 1 << 20):
            return True
        pid = processes.stat(pid).parent
    return False


class RealNode:
    """Every row runs with `python`, whichever release it names. `folder` is this check's own."""

    def __init__(self, cluster, folder, gpu, python=machine.PYTHON):
        self.cluster, self.folder, self.gpu, self.python = cluster, folder, gpu, python
        self.card = Card(cluster.devices()[0].memory // gpu.shards >> 20)

    @functools.cached_property
    def _apptainer(self):
        from tests.jobs.everyday.apptainer import Apptainer  # which the kit lacks

        return Apptainer(self.cluster, SimpleNamespace(folder=self.folder), self.folder)

    def _has(self, name):
        """As the jobs' user finds it."""
        if name == "apptainer":
            return shutil.which("micromamba") and not machine.KIT
        ask = 'command -v "$2" || "$0" -c "$1" "$2"'
        return not self.cluster.run("sh", "-c", ask, self.python, machine.FIND_MODULE, name).returncode

    def need(self, *names):
        """Skips the check unless jobs have these modules or programs."""
        if self.cluster.run("sh", "-c", '"$0" -V', self.python).returncode:
            pytest.skip(f"the jobs' user, {self.cluster.user}, cannot run {self.python}")
        if missing := " and ".join(name for name in names if not self._has(name)):
            pytest.skip(f"it needs {missing}".replace("apptainer", "micromamba and a network, for Apptainer"))

    def need_for(self, row):
        if row.four_shards and self.gpu.shards != 4:
            pytest.skip("its figures are those of a card with 4 shards")
        if row.python in ("jax", "tensorflow", "cupy"):
            self.need(row.python)
        elif not re.search(r"take(\.py)? cuda|work\.py|driver\.py|\./indirect", row.script):
            self.need("torch")
        self.need(*row.needs.split())

    def _peak(self, mark, ended):
        peak, own = 0, set()
        while not ended.wait(INTERVAL):
            held = machine.held_by_process(self.gpu)
            own = {pid for pid in held if pid in own or _belongs(pid, mark)}
            peak = max(peak, sum(held[pid] for pid in own))
        return int(peak)

    def run(self, row, opted_out=False, files=()):
        """The peak is the sum of NVML's figures for the job's processes. `files` are copied to its folder."""
        folder, programs = batch.job_folder(self.cluster, self.python), []
        for path in (*machine.PROGRAMS.glob("*.py"), *files):
            shutil.copy(path, folder)
            (folder / path.name).chmod(0o755)
        env = {"SBATCH_JOB_NAME": folder.name, "TMPDIR": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
        env.update(ON_DEMAND if opted_out else {})
        if "apptainer" in row.needs:
            where = "import sys; print(sys.prefix); print(sys.base_prefix)"
            prefixes = subprocess.check_output([self.python, "-c", where], text=True).splitlines()
            env.update(self._apptainer.variables(folder, sorted({"/usr", *prefixes})), APPTAINER_NV="1")
            programs.append(self._apptainer.bin)
        ended = threading.Event()
        with ThreadPoolExecutor() as pool:
            peak = pool.submit(self._peak, f"SLURM_JOB_NAME={folder.name}\0".encode(), ended)
            try:
                status, output = batch.submit(self.cluster, row, folder, opted_out, env, programs)
            except BaseException:  # such as the check's time limit
                self.cluster.run("scancel", f"--name={folder.name}")
                print(*(path.read_text(errors="replace")[-5000:] for path in folder.glob("job.out")))
                raise
            finally:
                ended.set()
        shutil.rmtree(folder, ignore_errors=True)
        return Run(status, output, peak.result())

    def control(self, row, files=()):
        """Runs the script opted out, where it must finish."""
        control = self.run(row, True, files)
        print(f"==== control: status {control.status}, peak {control.peak} MiB\n{control.output[-5000:]}")
        for reason in control.results("cannot run"):
            pytest.skip(reason)
        finished(row, control)
        return control

    def check(self, row, is_control, files=()):
        """The row's outcome; or its control alone, which is run once that has failed."""
        self.need_for(row)
        if is_control:
            self.control(row, files)
        else:
            job = self.run(row, files=files)
            check(row, self.card, job)
            assert job.peak, "NVML listed none of the job's processes"
