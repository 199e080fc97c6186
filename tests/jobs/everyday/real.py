"""The table on a real card: shards of about 4 GiB, and nvidia-smi outside the job as the judge."""

import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

from shardguard.sandbox.config import Layout
from tests.helpers.clusters import wait_for
from tests.jobs.everyday import batch
from tests.jobs.everyday.apptainer import Apptainer
from tests.jobs.everyday.outcomes import Card, Run

SLACK = 64  # MiB: a card's use includes a little that the driver charges to no process
FIND_MODULE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec(sys.argv[1]))"


class RealNode:
    """Nothing else may use the card meanwhile. Every row runs with `python`, whichever release it names."""

    def __init__(self, start_cluster, folder, gpu, minor, python=sys.executable):
        self._folder, self._uuid, self._python = folder, gpu.uuid, python
        shards = self._shards = round(gpu.memory_mib / 4096)
        lines = (f"Name=gpu File=/dev/nvidia{minor}", f"Name=shard Count={shards}")
        self.cluster = start_cluster(layouts=[Layout(f"gpu:1,shard:{shards}", lines)])
        memory = wait_for(lambda: self.cluster.devices() and self.cluster.devices()[0].memory, timeout=120)
        self.card, self._idle = Card(memory // shards >> 20, SLACK), self._used()

    def _used(self):
        query = ["nvidia-smi", "-i", self._uuid, "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query, timeout=60))

    @functools.cached_property
    def _apptainer(self):
        return Apptainer(self.cluster, SimpleNamespace(folder=self._folder), self._folder)

    def _has(self, name):
        if name == "apptainer":
            return shutil.which("micromamba")
        return shutil.which(name) or not subprocess.call([self._python, "-c", FIND_MODULE, name])

    def lacks(self, row):
        """Why the row cannot run here, or ""."""
        framework = row.python if row.python in ("jax", "tensorflow", "cupy") else "torch"
        missing = [name for name in (framework, *row.needs.split()) if not self._has(name)]
        if missing:
            return f"it needs {' and '.join(missing)}".replace("apptainer", "micromamba, for Apptainer")
        if row.four_shards and self._shards != 4:
            return f"this card has {self._shards} shards"
        return ""

    def run(self, row, opted_out):
        folder, env, programs = batch.job_folder(self.cluster, self._python), {}, []
        if "apptainer" in row.needs:
            where = "import sys; print(sys.prefix); print(sys.base_prefix)"
            prefixes = subprocess.check_output([self._python, "-c", where], text=True).splitlines()
            env = {**self._apptainer.variables(folder, sorted({"/usr", *prefixes})), "APPTAINER_NV": "1"}
            programs.append(self._apptainer.bin)
        wait_for(lambda: self._used() <= self._idle)
        with ThreadPoolExecutor() as pool:
            job, peak = pool.submit(batch.submit, self.cluster, row, folder, opted_out, env, programs), 0
            while not wait([job], timeout=0.05).done:
                peak = max(peak, self._used() - self._idle)
        shutil.rmtree(folder)
        return Run(*job.result(), peak)

    def beside_control(self, row):
        return [self.run(row, opted_out) for opted_out in (False, True)]
