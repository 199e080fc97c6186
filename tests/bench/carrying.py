"""What carrying the layers adds to starting programs, in shells that real srun has started.

The shells take turns, so that other load affects them alike. A figure is the median of the turns' ratios.
"""

import contextlib
import shutil
import statistics
import subprocess
import sys

from shardguard.sandbox.cluster import public_folder
from tests.bench._report import Report
from tests.helpers.clusters import CHECKOUT, TestCluster, install_checkout
from tests.helpers.simgpu import SimulatedGpus
from tests.site.compat import released

ALL_LAYERS = "layers=env,python,driver,view quiet=yes"
STARTS = {
    "/bin/true": "for _ in {1..20}; do /bin/true; done",
    "/bin/true, found on PATH by env": "for _ in {1..20}; do env true; done",
    "Python": "/usr/bin/python3 -c pass",
}
SYSTEM = """awk 'BEGIN { for (i = 0; i < 20; i++) system("/bin/true") }'"""
# The driver layer's files are compiled apart, as most projects' are. A turn is one of them.
BUILD = "make -sB -C project -f /dev/null CFLAGS='-O2 -D_GNU_SOURCE' {}.o"


def seconds(shell, command):
    print(f"a=$EPOCHREALTIME; {command} || exit; echo $a $EPOCHREALTIME", file=shell.stdin, flush=True)
    start, end = (float(stamp.replace(",", ".")) for stamp in shell.stdout.readline().split())
    return end - start


def ratio(own, base, commands):
    ratios = []
    for turn, command in enumerate(commands):
        taken = {shell: seconds(shell, command) for shell in ((own, base) if turn % 2 else (base, own))}
        ratios.append(taken[own] / taken[base])
    return statistics.median(ratios)


def measure(cluster, plugins, report):
    with contextlib.ExitStack() as running:
        shells = []
        for installation, flags, has_library in plugins:
            cluster.installation = installation
            cluster.configure(ALL_LAYERS)
            shell = cluster.popen("srun", "--gres=shard:1", *flags, "bash", stdin=subprocess.PIPE)
            shells.append(running.enter_context(shell))
            running.callback(shell.stdin.close)
            seconds(shell, "! " * (not has_library) + f"grep -q {installation.guard} /proc/self/maps")
        old, opted_out, own = shells
        for name, command in STARTS.items():
            report.at_most(
                f"times as long as in the last release: {name}", ratio(own, old, [command] * 300), 1.05
            )
        print(f"{ratio(own, old, [SYSTEM] * 100):8.2f}  the same by system(), which takes a second shell")
        plain = ratio(own, opted_out, [STARTS["/bin/true"]] * 300)
        print(f"{plain:8.2f}  times as long as opted out: /bin/true")
        seconds(own, f"cp -r {cluster.work}/source project")
        files = [BUILD.format(source.stem) for source in (CHECKOUT / "guard").glob("*.c")]
        report.at_most("times as long as opted out: a C build", ratio(own, opted_out, files * 10), 1.03)


def main():
    report, folder = Report(), public_folder("shardguard-bench-")
    own, old = install_checkout(), released.install(folder / "released")
    try:
        with TestCluster(own, ALL_LAYERS, SimulatedGpus(folder / "gpus")) as cluster:
            shutil.copytree(CHECKOUT / "guard", cluster.work / "source")
            measure(cluster, [(old, [], True), (own, ["--shardguard=off"], False), (own, [], True)], report)
    finally:
        shutil.rmtree(folder)
        shutil.rmtree(own.prefix)
    return report.status


if __name__ == "__main__":
    sys.exit(main())
