"""Thousands of steps of mixed kinds, from two users over two nodes, with every layer on.

    python -m tests.soak [STEPS] [MINUTES]

It stops by itself, and fails on a wrong cap, a failed launch, a drained node or anything left over.
"""

import collections
import itertools
import os
import random
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from shardguard.sandbox.cluster import public_folder
from shardguard.sandbox.config import Layout
from tests.clusters import OTHER_USER, TestCluster, install_checkout, wait_for
from tests.simgpu import SimulatedGpus

SHARDS = {"n1": 4, "n2": 8}  # of each GPU
MIB = 16384
SHOW = "/bin/sh -c 'echo cap=${SHARDGUARD_LIMIT_MB:-none} ${SHARDGUARD_LEDGER:+ledger}'"
AT_ONCE = 4


def cap(node, shards, procs=1):
    part = MIB * shards // (SHARDS[node] * procs)
    return f"cap={max(part - 512, part // 2)} ledger"


def scenario(chance):
    """(its kind, a shell command, its number of steps, the lines that it must print)."""
    node, shards, none = chance.choice(list(SHARDS)), chance.randint(1, 3), "cap=none"
    job, own = f"-Q -w {node} --gres=shard:{shards}", cap(node, shards)
    inner = f"srun -Q {SHOW}; srun -Q --gres=shard:1 {SHOW}; srun -Q --gres=none {SHOW}"
    inner += f"; srun -Q --shardguard=off {SHOW}; srun -Q --export=NONE {SHOW}"
    inner_lines = [own, cap(node, 1), none, none, own]
    batch = f"out=$(mktemp -u -p .); mkfifo $out; sbatch {job} -o $out <<'END'\n#!/bin/sh\n"
    batch += f"{SHOW}; {inner}\nEND\ncat $out; rm $out"
    return chance.choice(
        [
            ("one task", f"srun {job} {SHOW}", 1, [own]),
            ("several tasks", f"srun {job} -n4 {SHOW}", 1, [cap(node, shards, 4)] * 4),
            ("procs=", f"srun {job} --shardguard=procs=2 {SHOW}", 1, [cap(node, shards, 2)]),
            ("opted out", f"SHARDGUARD=off srun {job} {SHOW}", 1, [none]),
            ("whole GPU", f"srun -Q -w {node} --gres=gpu:1 {SHOW}", 1, [none]),
            ("no GPU", f"srun -Q -w {node} {SHOW}", 1, [none]),
            ("two nodes", f"srun -Q -N2 --gres=shard:1 {SHOW}", 1, [cap("n1", 1), cap("n2", 1)]),
            (
                "allocation",
                f"salloc {job} sh <<'END'\n{inner.replace('srun', 'srun -i none')}\nEND",
                5,
                inner_lines,
            ),
            ("batch job", batch, 6, [own, *inner_lines]),
        ]
    )


def scenarios(steps, deadline):
    chance = random.Random(1)
    while steps > 0 and time.monotonic() < deadline:
        chosen = scenario(chance)
        steps -= chosen[2]
        yield chosen


def footprint(cluster):
    """What must be the same before and after."""
    cluster.wait_until_empty()
    wait_for(lambda: not cluster.named("slurmstepd"))
    time.sleep(2)
    holders = [*map(cluster.pid, cluster.nodes), *cluster.running("agent.main()")]
    return {
        "processes": sorted(cluster.processes()),
        # The least of a few looks, since the keeper and slurmd open files for a moment.
        "descriptors": [min(len(os.listdir(f"/proc/{pid}/fd")) for _ in range(200)) for pid in holders],
        "state files": sorted(str(path) for path in cluster.state_dir.rglob("*")),
        "drained": cluster.drained(),
    }


def soak(cluster, steps, minutes):
    users = itertools.cycle([cluster.user, OTHER_USER])
    done, faults = collections.Counter(), []

    def run(chosen):
        kind, command, count, expected = chosen
        result = cluster.run("sh", "-c", command, user=next(users))
        lines = sorted(line.strip() for line in result.stdout.splitlines() if line.startswith("cap="))
        done[kind] += count
        if result.returncode or lines != sorted(expected) or "error" in result.stderr + result.stdout:
            faults.append(f"{command}\n  expected {expected}\n  {result.stdout!r}\n  {result.stderr!r}")

    cluster.srun("-N2", "--gres=shard:1")  # slurmd opens some files at its first job
    before, start = footprint(cluster), time.monotonic()
    waiting = scenarios(steps, start + 60 * minutes)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        while batch := list(itertools.islice(waiting, 200)):
            list(pool.map(run, batch))
    print(f"{sum(done.values())} steps in {time.monotonic() - start:.0f} s: {dict(done)}")
    after = footprint(cluster)
    faults += [
        f"{name}: {before[name]} became {after[name]}" for name in before if before[name] != after[name]
    ]
    faults += [
        line
        for node in cluster.nodes
        for line in cluster.logged(node)
        if not line.startswith("job=") or "error" in line or "silent" in line
    ]
    if sum(done.values()) < steps:
        faults.append(f"only {sum(done.values())} of {steps} steps ran within {minutes} minutes")
    return faults


def main(steps=5000, minutes=30):
    installation, folder = install_checkout(), public_folder("shardguard-soak-")
    layouts = [Layout.of([("a100", shards)] * 4) for shards in SHARDS.values()]
    try:
        gpus = SimulatedGpus(folder, memory_mib=[MIB] * 4)
        with TestCluster(installation, "layers=env,python,driver quiet=yes", gpus, layouts) as cluster:
            faults = soak(cluster, steps, minutes)
    finally:
        shutil.rmtree(installation.prefix)
        shutil.rmtree(folder)
    print(*faults[:20], f"{len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
