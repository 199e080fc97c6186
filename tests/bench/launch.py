"""What the plugin adds to `srun true`: python -m tests.bench.launch [PAIRS]

Each pair is one launch with the plugin and one without, on the same sandbox, in alternating order.
"""

import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from shardguard.sandbox.cluster import find_program
from tests.bench._report import Report
from tests.clusters import TestCluster, install_checkout, wait_for

SETTINGS = "gpu_memory=16G on_error=fail"


def launch(cluster, settings, arguments):
    """Seconds for one srun, without the sandbox's wrapper, whose cost would flatter the ratio."""
    cluster.configure(settings)
    wait_for(lambda: not cluster.named("slurmstepd"))
    env = {"LD_PRELOAD": str(cluster.installation.loopback)}
    # Python forks a child that changes its user, which takes long, so the clock runs inside.
    timed = 'a=$EPOCHREALTIME; "$@" || exit; echo $a $EPOCHREALTIME'
    result = cluster.run("bash", "-c", timed, "-", find_program("srun"), *arguments, "true", env=env)
    assert result.returncode == 0, result.stderr
    assert ("shardguard: " in result.stderr) == (settings is not None and "shard" in arguments[0])
    start, end = (float(stamp.replace(",", ".")) for stamp in result.stdout.split())
    return end - start


def pairs(cluster, count, *arguments):
    """Seconds (with, without) the plugin."""
    found = []
    for number in range(-2, count):
        order = (SETTINGS, None) if number % 2 else (None, SETTINGS)
        seconds = {settings: launch(cluster, settings, arguments) for settings in order}
        found += [(seconds[SETTINGS], seconds[None])] if number >= 0 else []
    return found


def ratio(timings):
    return statistics.median(capped / plain for capped, plain in timings)


def added_ms(timings):
    return 1000 * statistics.median(capped - plain for capped, plain in timings)


def megabytes(pid, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


def policy_memory(cluster):
    """The policy process's peak in MB, with what it shares with slurmstepd; and how many are left later."""
    cluster.configure(SETTINGS)
    # With many tasks it lives long enough to be seen.
    step = cluster.popen(
        "srun", "--gres=shard:1", "-n64", "sh", "-c", "echo; sleep 1", stderr=subprocess.DEVNULL
    )
    peak = 0.0
    while not peak or cluster.named("shardguard"):
        for pid in cluster.named("shardguard"):
            try:
                peak = max(peak, megabytes(pid, "VmHWM"))
            except (OSError, TypeError):
                break
        assert step.poll() is None, "the policy was never seen"
    for _ in range(64):
        step.stdout.readline()
    left = len(cluster.named("shardguard"))
    step.wait()
    return peak, left


def main(count):
    report = Report()
    installation = install_checkout()
    try:
        with TestCluster(installation, SETTINGS) as cluster:
            wait_for(cluster.devices)
            time.sleep(1)  # for the keeper's pass of NVML
            print(
                f"Slurm {cluster.release[0]}.{cluster.release[1]:02d}, {os.cpu_count()} cores, {count} pairs"
            )
            for name, gres, most in (
                ("a shard step", "shard:1", 1.35),
                ("a step without shards", "gpu:1", 1.05),
            ):
                timings = pairs(cluster, count, f"--gres={gres}")
                plain = 1000 * statistics.median(plain for _, plain in timings)
                report.at_most(f"{name}, over {plain:.0f} ms without the plugin", ratio(timings), most)
            few, many = (
                added_ms(pairs(cluster, count // 2, "--gres=shard:1", f"-n{n}")) / n for n in (6, 64)
            )
            report.at_most(
                f"cost per task with 64 tasks ({many:.2f} ms) over that with 6 ({few:.2f} ms)", many / few, 1
            )
            peak, left = policy_memory(cluster)
            report.at_most("MB resident in the policy process, for all of a step's tasks", peak, 15)
            report.at_most("policy processes once the tasks run", left, 0)
    finally:
        shutil.rmtree(installation.prefix)
    return report.status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 60))
