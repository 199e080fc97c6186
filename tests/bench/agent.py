"""What the agent costs a node and the controller: python -m tests.bench.agent [STEPS] [IDLE_SECONDS]

One node with simulated GPUs, under the default layers.
"""

import os
import re
import shutil
import signal
import statistics
import sys
import time
from pathlib import Path

from shardguard.agent import reader
from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from tests.bench._report import Report
from tests.bench.launch import SETTINGS, launch
from tests.helpers.clusters import PYTHON, TestCluster, install_checkout, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.helpers.simgpu.test_cards import HOLDER

ROUNDS, JOBS = 7, 32


def run_steps(cluster, count):
    """One batch job of that many steps, in turn."""
    script = f"for n in $(seq {count}); do srun -Q true || break; done; echo ran $n"
    output = cluster.work / f"steps-{time.monotonic_ns()}"
    cluster.run("sbatch", "--gres=shard:1", "-o", output, "--wrap", script)
    wait_for(lambda: time.sleep(1) or (output.exists() and "ran " in output.read_text()), timeout=60 + count)
    assert f"ran {count}\n" in output.read_text(), output.read_text()


def megabytes(pids, field):
    found = (
        re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M) for pid in pids
    )
    return sum(int(match[1]) for match in found) / 1024


def resident_megabytes(pids):
    """Each physical page that any of them has, once. RSS counts it again for each fork, and PSS gives a
    part of it to other programs. Only root sees the pages' numbers.
    """
    size, pages = os.sysconf("SC_PAGE_SIZE"), set()
    for pid in pids:
        spans = re.findall(r"^(\w+)-(\w+) .*(?<!vsyscall\])$", Path(f"/proc/{pid}/maps").read_text(), re.M)
        with open(f"/proc/{pid}/pagemap", "rb", 0) as pagemap:
            for start, end in ((int(start, 16) // size, int(end, 16) // size) for start, end in spans):
                entries = memoryview(os.pread(pagemap.fileno(), 8 * (end - start), 8 * start)).cast("Q")
                pages.update(entry % (1 << 55) for entry in entries if entry >> 63)
    assert len(pages) > 1, "this benchmark needs root"
    return len(pages) * size / (1 << 20)


def cpu_seconds(pids):
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def at_rest(cluster):
    wait_for(lambda: not cluster.named("slurmstepd") and not cluster.named(reader.NAME))
    cluster.wait_for_agents()
    time.sleep(1.5)  # the agent has looked, and reaped its reader
    return list(cluster.agent().values())


def footprint(cluster):
    pids = at_rest(cluster)
    descriptors = sum(min(len(os.listdir(f"/proc/{pid}/fd")) for _ in range(50)) for pid in pids)
    return pids, megabytes(pids, "Anonymous"), descriptors


def idle(cluster, report, seconds):
    pids, supervisor = at_rest(cluster), [cluster.the_one_named("shardguard-tend")]
    before = cpu_seconds(pids + supervisor)
    time.sleep(seconds)
    used = cpu_seconds(pids + supervisor) - before
    report.at_most("% of a core for the idle agent", 100 * used / seconds, 0.2)
    what = f"MB of RSS for it, its warm policy and the waiting child ({megabytes(pids, 'Pss'):.0f} MB of PSS)"
    report.at_most(what, megabytes(pids, "Rss"), 40)
    report.at_most("MB of RSS for its supervisor", megabytes(supervisor, "Rss"), 14)


def children_cpu_seconds(pids):
    """Of those that have been reaped, such as the reader's helpers."""
    fields = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(own[13]) + int(own[14]) for own in fields) / os.sysconf("SC_CLK_TCK")


def reading(installation, folder, report, seconds):
    """Beside JOBS jobs on four GPUs, each with a process on its card."""
    gpus, layout = SimulatedGpus(folder, [81920] * 4), Layout.of([("a100", JOBS // 4)] * 4)
    cluster = TestCluster(installation, SETTINGS, gpus, [layout], embedded=False)
    conf = cluster.etc / "slurm.conf"  # each job needs a core
    conf.write_text(re.sub(r"CoresPerSocket=\d+", f"CoresPerSocket={JOBS}", conf.read_text()))
    with cluster:
        (cluster.work / "hold.py").write_text(HOLDER)
        submit = ["--gres=shard:1", "--mem=1", "-o/dev/null", f"--wrap=sleep 1h | {PYTHON} hold.py 1000"]
        for _ in range(JOBS):
            cluster.run("sbatch", *submit)
        wait_for(lambda: sum(len(gpus.processes(gpu)) for gpu in range(4)) == JOBS, timeout=300)
        pids = [*cluster.agent().values(), *map(cluster.the_one_named, (reader.NAME, "shardguard-tend"))]
        before = cpu_seconds(pids) + children_cpu_seconds(pids)
        time.sleep(seconds)
        used = cpu_seconds(pids) + children_cpu_seconds(pids) - before
        kept = [path.read_text() for path in cluster.state_dir.glob("n1/jobs/*/readings")]
        assert len(kept) == JOBS and all(f" {1000 << 20} " in text for text in kept), kept
        assert all(int(text.split()[2]) >= seconds // 5 for text in kept), "it was not read every 5 s"
        what = f"% of a core for the agent, its reader and its supervisor beside {JOBS} jobs"
        report.at_most(what, 100 * used / seconds, 0.5)
        what = (
            f"MB resident for those and the warm policy (their RSS adds up to {megabytes(pids, 'Rss'):.0f})"
        )
        report.at_most(what, resident_megabytes(pids), 45)


def growth(cluster, report, steps):
    (pids, memory, descriptors), before = footprint(cluster), cluster.launches()
    run_steps(cluster, steps)
    pids_after, memory_after, descriptors_after = footprint(cluster)
    warm = (cluster.launches() - before)["warm"]
    report.at_most(
        f"MB of growth over {steps} steps and their script, {warm} of them warm", memory_after - memory, 0.25
    )
    report.at_most("more descriptors", descriptors_after - descriptors, 0)
    report.at_most("of its two lasting processes were replaced", len({*pids[:2]} - {*pids_after}), 0)


def broken(cluster, report):
    """Against a launch on the sound agent just before. A hung one looks to a step like a stopped one."""
    plugin = (cluster.installation, SETTINGS)
    for name, how in (("killed", signal.SIGKILL), ("stopped", signal.SIGSTOP)):
        added = []
        for _ in range(ROUNDS):
            at_rest(cluster)
            sound = launch(cluster, plugin, ["--gres=shard:1"])
            agent, *warm = at_rest(cluster)
            os.kill(agent, signal.SIGSTOP)  # or it might mend the others before the launch
            for pid in reversed(warm):
                os.kill(pid, how)
            before = cluster.launches()
            added.append(launch(cluster, plugin, ["--gres=shard:1"]) - sound)
            assert cluster.launches() - before == {"embedded": 1, "capped": 1}
            os.kill(agent, signal.SIGCONT)
        report.at_most(f"ms that a {name} agent adds to a launch", 1000 * statistics.median(added), 100)


def health(cluster, report):
    seconds = []
    for _ in range(ROUNDS):
        start = time.monotonic()
        assert cluster.run(cluster.installation.command, "check", "--health", user="root").returncode == 0
        seconds.append(time.monotonic() - start)
    report.at_most("s for `check --health`", statistics.median(seconds), 1)


def main(steps=5000, idle_seconds=60):
    report = Report()
    installation, folder = install_checkout(), public_folder("shardguard-bench-")
    try:
        with TestCluster(
            installation, SETTINGS, SimulatedGpus(folder, [16384] * 2), embedded=False
        ) as cluster:
            before = sum(cluster.requests())
            run_steps(cluster, 100)
            report.at_most(
                "requests to the controller for a job of 100 steps", sum(cluster.requests()) - before, 1
            )
            idle(cluster, report, idle_seconds)
            growth(cluster, report, steps)
            broken(cluster, report)
            health(cluster, report)
        reading(installation, folder / "busy", report, idle_seconds)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    return report.status


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
