"""The table's simulated node: one card of 16 GiB in 4 shards, on which a context takes 518 MiB."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.helpers.simgpu import MIB, SimulatedGpus
from tests.jobs.containers.jobs import needed_folders
from tests.jobs.everyday import batch, llama
from tests.jobs.everyday.apptainer import Apptainer
from tests.jobs.everyday.outcomes import Card, Run
from tests.jobs.frameworks import environments

MEMORY, CONTEXT = 16384, 518


class SimulatedNode:
    card = Card(budget=MEMORY // 4)

    def __init__(self, start_cluster, folder):
        self._folder = folder
        self.gpus = SimulatedGpus(folder / "gpus", [MEMORY], context_mib=CONTEXT)
        self.cluster = start_cluster(gpus=self.gpus)

    @functools.cached_property
    def _apptainer(self):
        return Apptainer(self.cluster, self.gpus, self._folder)

    def _prepare(self, row, opted_out):
        """Gives the function that runs the script. Each run has an empty copy of the card to itself."""
        folder = batch.job_folder(self.cluster, environments.python(row.python))
        gpus = SimulatedGpus(folder / "gpus", [MEMORY], context_mib=CONTEXT)
        env, programs = gpus.env(), [gpus.folder]
        if "apptainer" in row.needs:
            programs.append(self._apptainer.bin)
            env.update(self._apptainer.variables(folder, needed_folders(gpus)))
            env["APPTAINERENV_LD_LIBRARY_PATH"] = str(gpus.folder)  # in place of --nv
        if "llama-completion" in row.needs:
            binaries, runtime = llama.folders()
            programs.append(binaries)
            env["LD_LIBRARY_PATH"] += f":{runtime}"

        def run():
            finished = Run(
                *batch.submit(self.cluster, row, folder, opted_out, env, programs), gpus.peak() // MIB
            )
            shutil.rmtree(folder)
            return finished

        return run

    def beside_control(self, row):
        runs = [self._prepare(row, opted_out) for opted_out in (False, True)]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda run: run(), runs))
