"""Thousands of steps from two users over two nodes, with no settings, while faults are injected.

    python -m tests.robustness.soak [STEPS] [SEED]        as root

It fails on a lost or hung launch, a wrong cap that no line explains, a refused or cancelled job that was
within its budget, a drained node, or anything left over. Steps that Slurm 26.05 drops while slurmd stops are
counted apart.
"""

import collections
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
    def __init__(self, cluster, machines, seed):
        """`machines` has each node's simulated GPUs."""
        self.cluster, self.machines = cluster, machines
        self.steps, self.explained, self.failures = collections.Counter(), collections.Counter(), []
        self.dropped = collections.Counter()
        self._seed, self._faults = seed, Faults(cluster, seed)
        self._users, self._numbers = itertools.cycle([cluster.user, OTHER_USER]), itertools.count()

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
        name, began = f"soak{next(self._numbers)}", time.time()
        try:
            result = self.cluster.run("sh", "-c", job.command, env={"NAME": name}, user=next(self._users))
        except subprocess.TimeoutExpired as error:
            output = b"".join(filter(None, (error.stdout, error.stderr))).decode(errors="replace")
            # Its job would never end: an allocation has lost its client, or a batch FIFO its reader.
            return self._fail("hung", job.command, output, *self._cancel_queued(f"--name={name}"))
        printed = re.findall(r"^(job=\d+) (cap=.*)", result.stdout, re.MULTILINE)
        lines, output = sorted(line for _, line in printed), result.stdout + result.stderr
        if dropped := self._faults.dropped_steps(output, began, time.time()):
            self.dropped[job.kind] += dropped
            if dropped == job.steps:
                return None
        if (result.returncode and not dropped) or len(lines) != len(job.lines) - dropped:
            return self._fail("lost", job.command, output)
        if any("fits=no" in line for line in lines):
            return self._fail("refused within its budget", job.command, output)
        if any("more=granted" in line for line in lines):
            return self._fail("capped, but not held", job.command, output)
        if collections.Counter(lines) <= collections.Counter(job.lines):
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

    def _show(self, *what):
        return self.cluster.run("scontrol", "-d", "show", *what, user="root").stdout

    def _cancel_queued(self, *selection):
        """Gives what could explain why those jobs were still in the queue."""
        cluster, evidence = self.cluster, [self._show("nodes"), self._processes()]
        for job in cluster.run("squeue", "-h", "-o%i", *selection, user="root").stdout.split():
            evidence += [self._show("job", job), self._show("step", job)]
            about = re.compile(rf"(JobId=|StepId=|job[ =]|\[){job}\b")
            for daemon in ("slurmctld", *cluster.nodes):
                lines = list(filter(about.search, cluster.log(daemon).splitlines()))
                evidence += [f"{daemon}: {line}" for line in lines[-30:]]
            cluster.run("scancel", job, user="root")
        return evidence

    def _end_stuck_jobs(self):
        try:
            self.cluster.wait_until_empty()
        except AssertionError:
            self._fail("a job did not end", *self._cancel_queued())

    def _judge_resident(self, node):
        told = (self.cluster.work / f"{node}.resident").read_text()
        rounds = re.findall(r"(?ms)(.*?)^(?:fits|refused (\S+) (\S+))$\n", told)
        for output, began, ended in rounds:
            dropped = began and self._faults.dropped_steps(output, float(began), float(ended))
            if dropped:
                self.dropped["resident"] += dropped
            elif began:
                self._fail("a resident job was refused", node, output)
        if "fits" not in told or re.search("cancel|over its budget", told, re.IGNORECASE):
            self._fail("a resident job never ran, or was warned or cancelled", *set(told.splitlines()))

    def all(self, steps):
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
        faults, ended = self._faults, threading.Event()
        with ThreadPoolExecutor(AT_ONCE + 1) as pool:
            injecting = pool.submit(faults.inject_until, ended)
            try:
                list(pool.map(self.run, jobs.jobs(steps, self._seed)))
            finally:
                ended.set()
            injecting.result()
        seconds = time.monotonic() - start
        time.sleep(10)  # for the monitor to get over the last fault
        self._end("n1", monitor)
        for node in cluster.nodes:
            self._judge_resident(node)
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
        print(f"{self.dropped.total()} steps were dropped by a stopping slurmd: {dict(self.dropped)}")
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
        # A requeued job waits for cred_expire, which by default is as long as the soak waits for a job.
        # Besides the growing jobs, Slurm 26.05 requeues a batch job whose launch a stopping slurmd drops.
        cluster.slurm_conf["AuthInfo"] = f"socket={cluster.folder}/munge/socket,cred_expire=30"
        cluster.write_slurm_conf()
        with cluster:
            soak = Soak(cluster, machines, seed)
            soak.all(steps)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    return bool(soak.failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
