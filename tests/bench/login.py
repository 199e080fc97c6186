"""What the profile script adds to `ssh n1 true`, through a real sshd and pam_slurm_adopt. Needs root."""

import contextlib
import shutil
import statistics
import time

from shardguard.sandbox.cluster import public_folder
from tests.commands.running import hold
from tests.helpers import cgroups
from tests.helpers.clusters import TestCluster, install_checkout
from tests.helpers.simgpu import SimulatedGpus
from tests.site.login.sshd import Sshd

ROUNDS = 15
CASES = {"no job": None, "a job without shards": "--gres=gpu:1", "a job with a shard": "--gres=shard:1"}


def milliseconds(sshd, with_script):
    sshd.bashrc.write_text(f". {sshd.script}\n" * with_script)
    start = time.perf_counter()
    sshd.run("ssh", "n1", "true")
    return (time.perf_counter() - start) * 1000


def main():
    with contextlib.ExitStack() as stack:
        installation, folder = install_checkout(), public_folder("shardguard-bench-")
        for path in (installation.prefix, folder):
            stack.callback(shutil.rmtree, path)
        gpus = SimulatedGpus(folder, memory_mib=[16384] * 2)
        cluster = TestCluster(installation, "", gpus, slurm_conf=cgroups.SLURM_CONF)
        stack.enter_context(cgroups.constrained(cluster))
        sshd = stack.enter_context(Sshd(cluster).running())
        for name, gres in CASES.items():
            jobs = [hold(cluster, gres)] if gres else []
            pairs = [(milliseconds(sshd, False), milliseconds(sshd, True)) for _ in range(ROUNDS)]
            plain, scripted = map(statistics.median, zip(*pairs))
            print(f"{scripted / plain:8.2f}  times a login's {plain:.0f} ms, with {name}", flush=True)
            cluster.cancel(*jobs)


if __name__ == "__main__":
    main()
