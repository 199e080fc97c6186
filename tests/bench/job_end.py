"""What the plugin adds to a job's end: python -m tests.bench.job_end [PAIRS]

The job has taken a little of a simulated GPU, so its end has the most to do: it reads the ledger, asks the
controller, logs the account and prints advice. The time runs from the task's last command until srun
returns, in alternating pairs with and without the plugin.
"""

import shutil
import statistics
import sys
import time

from shardguard.sandbox.cluster import find_program, public_folder
from tests.bench._report import Report
from tests.bench.launch import SETTINGS, sandbox
from tests.helpers.clusters import install_checkout, wait_for
from tests.helpers.simgpu import SimulatedGpus


def take(cluster):
    return f"{cluster.gpus.folder}/take-gpu-memory 100"


def ending(cluster, settings):
    cluster.configure(settings)
    wait_for(lambda: not cluster.named("slurmstepd"))
    task = f"{take(cluster)} >&2; sleep 0.06; echo $EPOCHREALTIME"  # meanwhile the agent forks a child
    srun = [find_program("srun"), "--gres=shard:3", "bash", "-c", task]
    env = {"LD_PRELOAD": str(cluster.loopback)}
    result = cluster.run("bash", "-c", '"$@" && echo $EPOCHREALTIME', "-", *srun, env=env)
    assert ("would do" in result.stderr) == (settings is not None), result.stderr
    start, end = (float(stamp.replace(",", ".")) for stamp in result.stdout.split())
    return 1000 * (end - start)


def added_ms(cluster, count):
    differences = []
    for number in range(count):
        order = (SETTINGS, None) if number % 2 else (None, SETTINGS)
        took = {settings: ending(cluster, settings) for settings in order}
        differences.append(took[SETTINGS] - took[None])
    return statistics.median(differences)


def requests_at_end(cluster):
    """Of a job of 100 steps, after its first has run."""
    cluster.configure(SETTINGS)
    steps = f"for _ in $(seq 100); do srun {take(cluster)}; done"
    cluster.run(
        "sbatch", "--gres=shard:3", "--wrap", f"touch began; until [ -e go ]; do sleep 0.1; done; {steps}"
    )
    wait_for((cluster.work / "began").exists)
    before = cluster.requests()[0]
    (cluster.work / "go").touch()
    while cluster.run("squeue", "-h").stdout:
        time.sleep(0.5)
    return cluster.requests()[0] - before


def main(count):
    report = Report()
    installation, folder = install_checkout(), public_folder("shardguard-bench-")
    try:
        with sandbox(installation, SETTINGS, SimulatedGpus(folder / "gpus", [16384])) as cluster:
            report.at_most("ms added to a job's end", added_ms(cluster, count), 10)
            report.at_most("controller requests for 100 steps and the job's end", requests_at_end(cluster), 1)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    return report.status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 60))
