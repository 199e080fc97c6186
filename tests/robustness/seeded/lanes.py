"""Runs jobs side by side. Each has a simulated card to itself, so the card's peak is the job's."""

import re
import subprocess
import time
from typing import NamedTuple

from tests.helpers.simgpu import MIB
from tests.robustness.seeded.jobs import SHARD, SHARDS

CARDS = 16  # on each of two nodes. Each is a type of its own, by which a job asks for it.
NODES = [[(f"card{node}{index:02d}", SHARDS, SHARDS * SHARD) for index in range(CARDS)] for node in (1, 2)]
LONGEST_JOB = 300  # seconds


class Outcome(NamedTuple):
    id: str
    type: str
    peak: int  # MiB, by the card, over all of the job's runs
    output: str


def _run(cluster, queue, name, job, gres, again):
    """Yields until the job has ended. `queue` has each listed job's id and reason, by its name."""
    gpu_type = gres.split(":")[1]
    gpus, card = cluster.machines[f"n{gpu_type[4]}"], int(gpu_type[5:])
    script, output = cluster.work / f"{name}.sh", cluster.work / f"{name}.out"
    script.write_text(job.script)
    script.chmod(0o755)
    gpus.reset_peaks(card)
    flags = [f"--job-name={name}", f"--gres={gres}", "--nodes=1", f"--ntasks={1 + (job.launcher != 'srun')}"]
    flags += [f"--output={output}", "--open-mode=append"] * (job.launcher == "sbatch")
    with output.open("a") as file:
        output.chmod(0o666)
        env = {"TYPE": gpu_type, "AGAIN": "1" * again}
        client = cluster.popen(job.launcher, *flags, script, env=env, stdout=file, stderr=subprocess.STDOUT)
    deadline, waits = time.monotonic() + LONGEST_JOB, 0
    while client.poll() is None:
        assert time.monotonic() < deadline, f"{name} hangs:\n{job.script}\n{output.read_text()}"
        yield
    yield  # for a listing that is later than the submission
    while name not in queue or queue[name][1] in ("PD", "R", "CG", "CF") or gpus.used(card):
        assert time.monotonic() < deadline, f"{name} hangs:\n{job.script}\n{output.read_text()}"
        waits += name in queue and queue[name][1:] == ["PD", "BeginTime"]
        if waits == 5:  # Slurm holds a requeued job back for two minutes, and refuses it at once
            cluster.run("scontrol", "update", f"job={queue[name][0]}", "starttime=now", user="root")
        yield
    return Outcome(queue[name][0], gpu_type, gpus.peak(card) // MIB, output.read_text())


def run_all(cluster, requests, again=False):
    """`requests` are (job, gres) by name; a gres without its type takes any card. Gives outcomes by name."""
    waiting, running, outcomes, queue = dict(requests), {}, {}, {}
    while waiting or running:
        for gpu_type in (card[0] for node in NODES for card in node if card[0] not in running):
            suits = (name for name, (_, gres) in waiting.items() if re.match(rf"\w+:({gpu_type})?:", gres))
            if name := next(suits, None):
                job, gres = waiting.pop(name)
                running[gpu_type] = (
                    name,
                    _run(cluster, queue, name, job, gres.replace("::", f":{gpu_type}:"), again),
                )
        assert running, f"no card suits {waiting}"
        listing = cluster.run("squeue", "-h", "--states=all", "--format=%j %i %t %r", user="root").stdout
        queue.update((name, rest) for name, *rest in (line.split(" ", 3) for line in listing.splitlines()))
        for gpu_type, (name, lane) in list(running.items()):
            try:
                next(lane)
            except StopIteration as end:
                outcomes[name] = end.value
                del running[gpu_type]
        time.sleep(0.5)
    return outcomes
