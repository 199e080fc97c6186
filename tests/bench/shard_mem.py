"""`sbatch --shard-mem` beside `sbatch --gres` on a large cluster: python -m tests.bench.shard_mem [NODES]

A real controller has one live node, and powered-down cloud nodes of four kinds, in racks of 40. Each is in
two partitions. The commands take turns, with no inventory. The delay is the median difference within a pair.
"""

import re
import shutil
import statistics
import sys
import time

from tests.bench._report import Report
from tests.helpers.clusters import TestCluster, install_checkout

PAIRS, RACK = 40, 40
KINDS = (("a100", 4, 32), ("t4", 2, 8), ("h100", 8, 64), ("l4", 1, 6))  # with their GPUs and shards
SETTINGS = (
    "state_dir=/dev/null/state gpu_memory=a100:80G,t4:16G,h100:80G,l4:24G "
    "shard_layouts=a100:4+4,a100:8+8+8+8,t4:4+4,h100:8+8+8+8+8+8+8+8"
)
FLAGS = ("--shard-mem=10G", "--gres=shard:3")


def divide(racks, parts):
    return [racks[len(racks) * part // parts : len(racks) * (part + 1) // parts] for part in range(parts)]


class Large(TestCluster):
    count = 5000

    def write_slurm_conf(self):
        super().write_slurm_conf()
        lines, gres_conf = [], (self.etc / "gres.conf").read_text()
        racks = [f"{n}-{min(n + RACK, self.count) - 1}" for n in range(1, self.count, RACK)]
        for own, (name, gpus, shards) in zip(divide(racks, len(KINDS)), KINDS):
            facts = f"NodeAddr=127.0.0.1 State=CLOUD CPUs=64 Gres=gpu:{name}:{gpus},shard:{name}:{shards}"
            lines += [f"NodeName=c[{rack}] {facts} Features=ib,rack{rack}\n" for rack in own]
            nodes = f"c[{own[0].partition('-')[0]}-{own[-1].partition('-')[2]}]"
            gres_conf += (
                f"NodeName={nodes} Name=gpu Type={name} File={self.folder}/dev/nvidia[0-{gpus - 1}]\n"
            )
        self._write("etc/gres.conf", gres_conf)
        head, mark, rest = (self.etc / "slurm.conf").read_text().partition("PartitionName=")
        self._write("etc/slurm.conf", "".join([head, *lines, mark, rest]))

    def _all_idle(self):
        return self.run("sinfo", "-h", "-n", "n1", "-o", "%t").stdout.split() == ["idle"]

    def all_requests(self):
        """Of the jobs' user."""
        report = self.run("sdiag", user="root").stdout
        return sum(map(int, re.findall(rf"^\s*{self.user} +\( *\d+\) count:(\d+)", report, re.M)))

    def submit(self, flag):
        """The milliseconds that it takes."""
        start = time.perf_counter()
        result = self.run("sbatch", "--hold", flag, "--wrap=true")
        assert result.returncode == 0, result.stderr
        return 1000 * (time.perf_counter() - start)


def main(nodes=5000):
    report, installation = Report(), install_checkout()
    Large.count = nodes
    try:
        # Without PrivateData=cloud, Slurm 22.05 would not list the nodes.
        with Large(installation, slurm_conf={"PrivateData": "cloud"}) as cluster:
            cluster.configure(SETTINGS)
            assert len(set(cluster.run("sinfo", "-hN", "-o%N").stdout.split())) == nodes
            requests = []
            for flag in FLAGS:
                before = cluster.all_requests()
                cluster.submit(flag)
                requests.append(cluster.all_requests() - before)
            assert min(requests) > 0
            pairs = [[cluster.submit(flag) for flag in FLAGS] for _ in range(PAIRS)]
    finally:
        shutil.rmtree(installation.prefix)
    delay = statistics.median(by_size - by_gres for by_size, by_gres in pairs)
    report.at_most(f"ms that --shard-mem adds to sbatch, on {nodes} nodes", delay, 100)
    report.at_most("requests to the controller that it adds", requests[0] - requests[1], 2)
    return report.status


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
