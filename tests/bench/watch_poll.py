"""The CPU time of one poll of `shardguard watch`, its helpers' and one rendering of the metrics included.

The controller and its jobs are real, and so are the processes, which hang under stand-ins for slurmstepd.
That is the slower way to find their jobs, as they have no cgroups. The GPUs and NVML are simulated.
"""

import contextlib
import os
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from prometheus_client import generate_latest

from shardguard.commands.watch import Watch
from shardguard.monitor.overruns import Overruns
from shardguard.monitor.poll import Poller
from shardguard.sandbox import config
from shardguard.sandbox.cluster import public_folder
from shardguard.slurm.site import Site
from tests.bench._report import Report
from tests.helpers.clusters import TestCluster, install_checkout
from tests.helpers.simgpu import MIB, SimulatedGpus

GPUS, JOBS, PROCESSES, POLLS = 8, 256, 1000, 15

# Prints its children's ids. All of them end with their input.
STEPD = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <sys/wait.h>
int main(int count, char **words)
{
	char byte;
	for (int left = atoi(words[count - 1]); left; left--) {
		pid_t child = fork();
		if (child <= 0)
			return close(1), read(0, &byte, 1);
		dprintf(1, "%d\n", child);
	}
	close(1);
	while (wait(NULL) > 0)
		;
	return 0;
}
"""


def cpu_ms():
    spent = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return 1000 * sum(usage.ru_utime + usage.ru_stime for usage in spent)


def fill(cluster, stepd, jobs, processes, stack):
    """Running batch jobs of one shard each, with the processes spread over them."""
    submit = "sbatch --quiet --gres=shard:1 --mem=1 --output=/dev/null --wrap='exec sleep 1h' --job-name"
    submitted = cluster.run("sh", "-c", f"seq {jobs} | xargs -P4 -n1 {submit}", timeout=1800)
    assert submitted.returncode == 0, submitted.stderr
    poller, held, deadline = Poller(Site(None, 60), "n1"), [], time.monotonic() + 1800
    while len(held) < jobs:
        assert time.monotonic() < deadline, f"only {len(held)} of {jobs} jobs have started"
        time.sleep(2)
        held = [(job, gpu.index) for gpu in poller.poll().gpus for job in gpu.jobs]
    reading, writing = os.pipe()
    stack.callback(os.close, reading)
    started = []
    for number, (job, gpu) in enumerate(held):
        command = [f"slurmstepd: [{job}.0]", str((processes + number) // jobs)]
        started.append(subprocess.Popen(command, executable=stepd, stdin=reading, stdout=subprocess.PIPE))
        with started[-1].stdout as pids:
            for pid in pids:
                stack.enter_context(cluster.gpus.pretend(int(pid), 2, gpu))
    for process in started:
        stack.callback(process.wait)
    stack.callback(os.close, writing)


def measure(installation, stepd, scale):
    jobs, processes = JOBS * scale, PROCESSES * scale
    with contextlib.ExitStack() as stack:
        for old in stepd.parent.glob("gpus/*"):
            old.unlink()
        gpus = SimulatedGpus(stepd.parent / "gpus", [81920] * GPUS)
        layout = config.Layout.of([("a100", jobs // GPUS)] * GPUS)
        cluster = TestCluster(installation, gpus=gpus, layouts=[layout])
        conf = cluster.etc / "slurm.conf"  # each job needs a core
        conf.write_text(re.sub(r"CoresPerSocket=\d+", f"CoresPerSocket={jobs}", conf.read_text()))
        stack.enter_context(cluster)
        os.environ["SLURM_CONF"] = f"{cluster.etc}/slurm.conf"
        fill(cluster, stepd, jobs, processes, stack)

        poller = Poller(Site(None, 60), "n1")
        service, times = Watch(poller, Overruns(poller.controller, None, print), None, lambda: False), []
        for _ in range(POLLS):
            start = cpu_ms()
            service.step()
            text = generate_latest(service.registry)
            times.append(cpu_ms() - start)
    used = [float(line.split()[-1]) for line in text.splitlines() if line.startswith(b"shardguard_job_used")]
    assert (len(used), sum(used)) == (jobs, processes * 2 * MIB), "the poll did not attribute every process"
    median = statistics.median(times)
    sizes = f"{GPUS} GPUs, {jobs} jobs and {processes} processes"
    print(
        f"{median:8.1f}  ms of CPU for {sizes}; {times[0]:.1f} for the first poll, where all are new",
        flush=True,
    )
    return median


def compare(folder):
    stepd = folder / "slurmstepd"
    subprocess.run(["cc", "-O2", "-xc", "-", "-o", stepd], input=STEPD, text=True, check=True)
    installation, report = install_checkout(), Report()
    try:
        small, large = (measure(installation, stepd, scale) for scale in (1, 10))
    finally:
        shutil.rmtree(installation.prefix)
    report.at_most("ms of CPU for one poll", small, 100)
    report.at_most("times as long for ten times the jobs and processes", large / small, 10)
    return report.status


def main():
    if len(sys.argv) > 1:
        return compare(Path(sys.argv[1]))
    folder = public_folder("shardguard-bench-")
    try:  # The loader reads LD_LIBRARY_PATH only as a process starts.
        env = {**os.environ, "LD_LIBRARY_PATH": f"{folder}/gpus"}
        (folder / "gpus").mkdir()
        return subprocess.run([sys.executable, "-m", __spec__.name, folder], env=env).returncode
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    sys.exit(main())
