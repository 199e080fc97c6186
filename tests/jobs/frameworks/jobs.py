"""Runs the probe as a shard job, through real `srun`, on simulated GPUs."""

import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.jobs.frameworks import environments, probe

MEMORY = 16384
SHARD = ("srun", "--gres=shard:1")
OFF = "--shardguard=off"


def framework_of(name):
    """'torch-2.8' gives 'torch'."""
    return name.partition("-")[0]


class Jobs:
    """A cluster of 16 GiB GPUs with 4 shards each."""

    def __init__(self, start, folder, settings="", count=4, context_mib=0, **options):
        self._folder, self._count, self._numbers = folder, count, itertools.count()
        self._context_mib = context_mib
        self.gpus = self._new_gpus()
        self.cluster = start(settings, gpus=self.gpus, **options)
        self.probe = shutil.copy(probe.__file__, self.cluster.work)
        (self.cluster.work / "probe.py").chmod(0o644)

    def _new_gpus(self):
        folder = self._folder / f"{id(self)}-{next(self._numbers)}"
        return SimulatedGpus(folder, [MEMORY] * self._count, context_mib=self._context_mib)

    def command(self, name, *options):
        """The probe in one of `environments`."""
        return [environments.python(name), self.probe, framework_of(name), *options]

    def run(self, *arguments, env=None):
        """Runs a job on an empty copy of the cluster's cards. Its `peak` is the most MiB that it held."""
        gpus = self._new_gpus()
        run = self.cluster.run(*SHARD, *arguments, env={**gpus.env(), **(env or {})}, timeout=300)
        run.peak = max(gpus.peak(card) for card in range(self._count)) / MIB
        return run

    def beside_control(self, *arguments, env=None):
        """The job, and the same job opted out."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda flag: self.run(*flag, *arguments, env=env), ([], [OFF])))
