"""`status` and `watch` beside a long queue and an empty one: python -m tests.bench.long_queue [JOBS]

Two real clusters take turns. Each runs eight shard jobs that hold simulated GPU memory, of which one is over
its budget, so that the controller is asked about it. CPU time and peak memory include the helpers'.
"""

import contextlib
import shutil
import statistics
import sys

from shardguard.sandbox.cluster import public_folder
from tests.bench._report import Report
from tests.bench.launch import SETTINGS
from tests.helpers.clusters import TestCluster, install_checkout
from tests.helpers.simgpu import SimulatedGpus
from tests.site.monitor.actors import Holder

ROUNDS = 15
BATCH = 5000


def queue(cluster, count):
    """A pending array is one record, until an update to a part of it gives each element its own."""
    for _ in range(count // BATCH):
        submit = ["sbatch", "--parsable", "--hold", f"--array=1-{BATCH}", "--gres=shard:1", "--wrap=true"]
        array = cluster.run(*submit).stdout.strip()
        cluster.run("scontrol", "update", f"JobId={array}_[2-{BATCH}]", "Comment=apart", user="root")
    records = cluster.run("squeue", "-h", "-tPD", "-o%A", user="root").stdout.split()
    assert len(set(records)) == count, len(set(records))


def cost(cluster, command):
    """(seconds of CPU, the largest process's KB). A child of this process would inherit its peak."""
    timed = ["/usr/bin/python3", "-Ic", MEASURE, cluster.installation.command, *command.split()]
    result = cluster.run(*timed, user="root")
    assert result.returncode == 0, result.stderr
    return tuple(map(float, result.stdout.split()))


MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


def start(installation, folder, pending, stack):
    limits = {"MaxJobCount": pending + 100, "MaxArraySize": BATCH + 1, "MessageTimeout": 100}
    gpus = SimulatedGpus(folder / str(pending), [16384] * 2)
    cluster = stack.enter_context(TestCluster(installation, SETTINGS, gpus, slurm_conf=limits))
    for mib in [5000] + [1000] * 7:
        Holder(cluster, mib, "--gres=shard:1")
    queue(cluster, pending)
    return cluster


def main(pending=100_000):
    report = Report()
    installation, folder = install_checkout(), public_folder("shardguard-bench-")
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, installation.prefix)
        stack.callback(shutil.rmtree, folder)
        clusters = [start(installation, folder, count, stack) for count in (pending, 0)]
        loads = clusters[0].requests()[1]
        for command in ("status", "watch --once"):
            rounds = [[cost(cluster, command) for cluster in clusters] for _ in range(ROUNDS)]
            for column, name in enumerate(("CPU time", "memory")):
                ratio = statistics.median(long[column] / empty[column] for long, empty in rounds)
                report.at_most(f"times the {name} of `{command}`, with {pending} jobs pending", ratio, 1.2)
        report.at_most("loads of the whole queue", clusters[0].requests()[1] - loads, 0)
    return report.status


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
