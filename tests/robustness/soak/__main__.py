"""Thousands of steps from two users over two nodes, with no settings, while faults are injected.

    python -m tests.robustness.soak [STEPS] [SEED]        as root

It fails on a lost or hung launch, a wrong cap that no line explains, a refused or cancelled job that was
within its budget, a drained node, or anything left over.
"""

import collections
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from tests.helpers.clusters import OTHER_USER, TestCluster, install_checkout, wait_for
from tests.helpers.simgpu import SimulatedGpus
from tests.robustness.soak import jobs
from tests.robustness.soak.faults import Faults

AT_ONCE, GPUS_PER_NODE, MOST_SHOWN = 4, 5, 20
# What tells the user, or slurmd's log, that a cap is not the usual one.
EXPLANATION = re.compile(
    r"error: .*without a new cap|controller=silent|cap=[\d.]+%|cannot grow|has no receipt"
)


def footprint(cluster, machines):
    """What must be the same before and after."""
    cluster.wait_until_empty()
    wait_for(lambda: not cluster.named("slurmstepd"))
    wait_for(lambda: all(cluster.is_warm(node) and cluster.devices(node) for node in cluster.nodes), 90)
    time.sleep(5)
    # A record outlasts its job by ten minutes, and the counters and folders are made at a launch.
    files = [path for path in cluster.state_dir.rglob("*") if not {"recent", "launches"} & {*path.parts}]
    return {
        "processes": len(cluster.processes()),
        # The least of a few looks, since the agent opens files for a moment.
        "the agents' descriptors": [
            min(len(os.listdir(f"/proc/{pid}/fd")) for _ in range(200))
            for pid in cluster.running("agent.main()")
        ],
        "state files": sorted(str(path) for path in files if path.name != "jobs"),
        "GPU memory": [gpus.used(gpu) for gpus in machines.values() for gpu in range(GPUS_PER_NODE)],
    }


class Soak:
    def __init__(self, cluster, machines):
        """`machines` has each node's simulated GPUs."""
        self.cluster, self.machines = cluster, machines
        self.steps, self.explained, self.failures = collections.Counter(), collections.Counter(), []
        self._users = itertools.cycle([cluster.user, OTHER_USER])

    def _fail(self, kind, *details):
        self.failures.append(kind)
        print(
            time.strftime("%T"),
            f"FAILED, {kind}:",
            *details * (len(self.failures) <= MOST_SHOWN),
            sep="\n  ",
            flush=True,
        )

    def run(self, job):
        self.steps[job.kind] += job.steps
        try:
            result = self.cluster.run("sh", "-c", job.command, user=next(self._users))
        except subprocess.TimeoutExpired:
            return self._fail("hung", job.command)
        printed = re.findall(r"^(job=\d+) (cap=.*)", result.stdout, re.MULTILINE)
        lines, output = sorted(line for _, line in printed), result.stdout + result.stderr
        if result.returncode or len(lines) != len(job.lines):
            return self._fail("lost", job.command, output)
        if any("fits=no" in line for line in lines):
            return self._fail("refused within its budget", job.command, output)
        if any("more=granted" in line for line in lines):
            return self._fail("capped, but not held", job.command, output)
        if lines == sorted(job.lines):
            return None
        logs = [line for node in self.cluster.nodes for line in self.cluster.logged(node)]
        logged = [line for line in logs if line.startswith(printed[0][0] + " ")]
        if found := EXPLANATION.search("\n".join([output, *logged])):
            self.explained[found[0]] += 1
            return None
        return self._fail("wrong cap, and no line says so", job.command, job.lines, output, *logged)

    def _start_residents(self):
        for node in self.cluster.nodes:
            flags = ["-w", node, "--gres=shard:1", "-o", f"{node}.resident", "resident"]
            assert self.cluster.run("sbatch", *flags).returncode == 0
            wait_for((self.cluster.work / f"{node}.resident").exists)

    def _start_monitor(self, node):
        options = [f"--node={node}", "--interval=1", "--cancel-after=2", f"--textfile={node}.prom"]
        command = [self.cluster.installation.command, "watch", *options]
        with open(self.cluster.work / f"{node}.watch", "w") as log:
            return self.cluster.popen(
                *command, env=self.machines[node].env(), user="root", stdout=log, stderr=log
            )

    def _end(self, node, monitor):
        if monitor.poll() is not None:
            self._fail("the monitor ended", node)
        told = (self.cluster.work / f"{node}.resident").read_text()
        try:  # once state_dir has been emptied, a job is unseen between two of its steps
            wait_for(lambda: "\nshardguard_job_" in (self.cluster.work / f"{node}.prom").read_text())
        except AssertionError:
            self._fail("the monitor sees no job", node, *told.splitlines()[-10:], self._processes())
        monitor.terminate()
        monitor.wait()
        logged = (self.cluster.work / f"{node}.watch").read_text()
        if re.search("cancelled|overrun", logged):
            self._fail("the monitor found an overrun", *set(logged.splitlines()))

    def _processes(self):
        pids = ",".join(map(str, self.cluster.processes()))
        return subprocess.getoutput(f"ps -o pid,ppid,etime,stat,wchan,args -p {pids}")

    def _end_stuck_jobs(self):
        cluster = self.cluster
        with contextlib.suppress(AssertionError):
            return cluster.wait_until_empty()
        logs = [line for name in ("slurmctld", *cluster.nodes) for line in cluster.log(name).splitlines()]
        for job in cluster.run("squeue", "-h", "-o%i %T %N %r %j", user="root").stdout.splitlines():
            about = re.compile(rf"(JobId=|job[ =]|\[){job.split()[0]}\b")
            self._fail("a job did not end", job, *list(filter(about.search, logs))[-30:], self._processes())
            cluster.run("scancel", job.split()[0], user="root")

    def all(self, steps, seed):
        cluster = self.cluster
        own = f"{cluster.gpus.folder.parent}/$SLURMD_NODENAME"
        take = f'#!/bin/sh\nLD_LIBRARY_PATH={own} exec {own}/take-gpu-memory "$@"\n'
        for name, text in {
            "task": jobs.TASK,
            "resident": jobs.RESIDENT,
            "../bin/take-gpu-memory": take,
        }.items():
            (cluster.work / name).write_text(text)
            (cluster.work / name).chmod(0o755)
        cluster.srun("-N2", "--gres=shard:1")
        before, start = footprint(cluster, self.machines), time.monotonic()
        self._start_residents()
        monitor = self._start_monitor("n1")  # on the other node, the agent reads the cards
        faults, ended = Faults(cluster, seed), threading.Event()
        with ThreadPoolExecutor(AT_ONCE + 1) as pool:
            injecting = pool.submit(faults.inject_until, ended)
            try:
                list(pool.map(self.run, jobs.jobs(steps, seed)))
            finally:
                ended.set()
            injecting.result()
        seconds = time.monotonic() - start
        time.sleep(10)  # for the monitor to get over the last fault
        self._end("n1", monitor)
        for node in cluster.nodes:
            told = (cluster.work / f"{node}.resident").read_text()
            if "fits" not in told or re.search("refused|cancel|over its budget", told, re.IGNORECASE):
                self._fail("a resident job was refused, warned or cancelled", *set(told.splitlines()))
        (cluster.work / "stop").touch()
        self._end_stuck_jobs()
        after = footprint(cluster, self.machines)
        for name in before:
            if before[name] != after[name]:
                self._fail("left over", name, before[name], after[name])
        if cluster.drained() or "DRAIN" in cluster.log("slurmctld"):
            self._fail("drained", cluster.drained())
        print(f"Slurm {cluster.release}: {self.steps.total()} steps in {seconds:.0f} s: {dict(self.steps)}")
        print(f"{faults.counts.total()} faults injected: {dict(faults.counts)}")
        print(f"{self.explained.total()} jobs had another cap, with a line: {dict(self.explained)}")
        print(f"{len(self.failures)} failures: {dict(collections.Counter(self.failures))}")


def main(steps=10000, seed=1):
    installation, folder = install_checkout(), public_folder("shardguard-soak-")
    try:
        sizes = [jobs.MIB] * GPUS_PER_NODE
        machines = {node: SimulatedGpus(folder / node, sizes, context_mib=300) for node in jobs.SHARDS}
        # Whole-GPU jobs get a card without shards. Slurm 22.05 would give them one that a shard job holds.
        layouts = [
            Layout.of([("a100", shards)] * (GPUS_PER_NODE - 1) + [("h100", 0)])
            for shards in jobs.SHARDS.values()
        ]
        # The machines' cards have the same sizes and UUIDs, so either serves for both inventories.
        cluster = TestCluster(installation, "", machines["n1"], layouts)
        cluster.slurm_conf["AuthInfo"] = f"socket={cluster.folder}/munge/socket,cred_expire=30"
        cluster.write_slurm_conf()
        with cluster:
            soak = Soak(cluster, machines)
            soak.all(steps, seed)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
