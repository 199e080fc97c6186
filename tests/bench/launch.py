"""What the plugin adds to `srun true`, under the default layers: python -m tests.bench.launch [PAIRS]

Each pair is one launch with the plugin and one without, on the same sandbox, in alternating order. Each
launch is a job of its own, so it includes root's query. The GPUs are simulated, and `state_dir` is on a
tmpfs, as the default one in /run is. Slurm tracks by proctrack/linuxproc, and for root also by cgroup v2.
"""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from shardguard.sandbox.cluster import find_program, public_folder
from tests.bench._report import Report
from tests.helpers.cgroups import UnifiedCluster
from tests.helpers.clusters import TestCluster, install_checkout, wait_for
from tests.helpers.simgpu import SimulatedGpus

SETTINGS = "on_error=fail"


@contextlib.contextmanager
def sandbox(installation, settings, gpus, embedded=False, kind=TestCluster):
    with tempfile.TemporaryDirectory(prefix="shardguard-state-", dir="/dev/shm") as state_dir:
        os.chmod(state_dir, 0o755)
        cluster = kind(installation, settings, gpus, embedded=embedded)
        cluster.state_dir = Path(state_dir)
        cluster.configure(settings)
        with cluster:
            yield cluster


def launch(cluster, plugin, arguments):
    """Seconds for one srun, without the sandbox's wrapper, whose cost would flatter the ratio.

    `plugin` is an installation and its settings, which are None to leave it out.
    """
    cluster.installation, settings = plugin
    cluster.configure(settings)
    wait_for(lambda: not cluster.named("slurmstepd"))
    time.sleep(0.06)  # the agent forks its next child meanwhile, which must not slow the launch without it
    env = {"LD_PRELOAD": str(cluster.loopback)}
    # Python forks a child that changes its user, which takes long, so the clock runs inside.
    timed = 'a=$EPOCHREALTIME; "$@" || exit; echo $a $EPOCHREALTIME'
    result = cluster.run("bash", "-c", timed, "-", find_program("srun"), *arguments, "true", env=env)
    assert result.returncode == 0, result.stderr
    assert ("shardguard: " in result.stderr) == (settings is not None and "shard" in arguments[0])
    start, end = (float(stamp.replace(",", ".")) for stamp in result.stdout.split())
    return end - start


def pairs(cluster, count, *arguments):
    """Seconds (with, without) the plugin."""
    own, found = (cluster.installation, SETTINGS), []
    base = (cluster.installation, None)
    for number in range(-2, count):
        order = (own, base) if number % 2 else (base, own)
        seconds = {plugin: launch(cluster, plugin, arguments) for plugin in order}
        found += [(seconds[own], seconds[base])] if number >= 0 else []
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


def against_plain(cluster, report, count, name, gres, most):
    timings = pairs(cluster, count, f"--gres={gres}")
    plain = 1000 * statistics.median(plain for _, plain in timings)
    report.at_most(f"{name}, over {plain:.0f} ms without the plugin", ratio(timings), most)
    return timings


def with_agent(installation, gpus, report, count):
    with sandbox(installation, SETTINGS, gpus) as cluster:
        print(f"Slurm {cluster.release[0]}.{cluster.release[1]:02d}, {os.cpu_count()} cores, {count} pairs")
        against_plain(cluster, report, count, "a shard step", "shard:1", 1.12)
        started = cluster.launches()
        report.at_most("of those steps did without the agent", started["embedded"] / started["capped"], 0.05)
        against_plain(cluster, report, 2 * count, "a step without shards", "gpu:1", 1.02)
        few, many = (added_ms(pairs(cluster, count // 2, "--gres=shard:1", f"-n{n}")) / n for n in (6, 64))
        report.at_most(
            f"cost per task with 64 tasks ({many:.2f} ms) over that with 6 ({few:.2f} ms)", many / few, 1
        )


def without_agent(installation, gpus, report, count):
    with sandbox(installation, SETTINGS, gpus, embedded=True) as cluster:
        against_plain(cluster, report, count, "a shard step without the agent", "shard:1", 1.40)
        peak, left = policy_memory(cluster)
        report.at_most("MB resident in the policy process, for all of a step's tasks", peak, 15)
        report.at_most("policy processes once the tasks run", left, 0)
        assert not cluster.launches()["warm"]


def under_cgroup_v2(installation, gpus, report, count):
    """There Slurm kills what slurmstepd has forked, and sleeps a second if it has found anything."""
    for embedded, name, most in ((False, "a shard step", 1.12), (True, "the same without the agent", 1.40)):
        with sandbox(installation, SETTINGS, gpus, embedded, UnifiedCluster) as cluster:
            timings = against_plain(cluster, report, count, f"cgroup v2: {name}", "shard:1", most)
            report.at_most("of those steps took a second", sum(took > 1 for took, _ in timings) / count, 0.02)


def main(count):
    report = Report()
    installation, folder = install_checkout(), public_folder("shardguard-bench-")
    try:
        gpus = SimulatedGpus(folder / "gpus", [16384] * 2)
        with_agent(installation, gpus, report, count)
        without_agent(installation, gpus, report, count)
        if os.geteuid() == 0:
            under_cgroup_v2(installation, gpus, report, count)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    return report.status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 60))
