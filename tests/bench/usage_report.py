"""`shardguard usage` over 100,000 and 1,000,000 records, through a real sacct, slurmdbd and MariaDB.

    python -m tests.bench.usage_report [RECORDS...]        as root; it enters the Debian 13 chroot by itself

The records are generated: half are jobs and half their steps, over 30 days. The report's page and table are
left in the tests' cache.
"""

import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from shardguard.slurm import sacct
from shardguard.usage.accounting import selection
from shardguard.usage.progress import DAY, days
from tests.bench._report import Report
from tests.helpers import chroots
from tests.helpers.cache import cache_dir
from tests.helpers.clusters import install_checkout
from tests.site.accounting import month, programs
from tests.site.accounting.cluster import AccountingCluster

FIRST_ID = 1000


def sacct_alone(cluster):
    """The seconds of the same queries, with their output thrown away."""
    now, began = int(time.time()), time.monotonic()
    for first, last in days(now - month.DAYS * DAY, now, "sacct", lambda: 0):
        query = ["sacct", *sacct.FLAGS, "--delimiter=|01234567|", *selection(first, last)]
        result = cluster.run(*query, user="root", env=sacct.VARIABLES, stdout=subprocess.DEVNULL, timeout=900)
        assert result.returncode == 0, result.stderr
    return time.monotonic() - began


def report(cluster, records):
    """Its wall seconds, its own CPU seconds and MB, and the longest wait for a sign of progress."""
    out = cache_dir("usage-report") / str(records)
    terminal, errors = pty.openpty()
    command = [cluster.installation.command, "usage", f"--html={out}.html"]
    with open(f"{out}.txt", "w") as table:
        process = cluster.popen(*command, user="root", stdout=table, stderr=errors)
    signs, peak, proc = [time.monotonic()], 0, Path(f"/proc/{process.pid}")
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", (proc / "status").read_text()))])
        if select.select([terminal], [], [], 0.02)[0] and b"of the period" in os.read(terminal, 4096):
            signs.append(time.monotonic())
    signs.append(time.monotonic())
    ticks = sum(map(int, (proc / "stat").read_text().rpartition(")")[2].split()[11:13]))  # without sacct's
    assert process.wait() == 0
    assert Path(f"{out}.txt").read_text().startswith(f"{records // 2 + 1:,} GPU jobs")
    silence = max(later - earlier for earlier, later in zip(signs, signs[1:]))
    return signs[-1] - signs[0], ticks / os.sysconf("SC_CLK_TCK"), peak * 1024 / 1e6, silence


def measure(sizes):
    installation, figures, costs, jobs = install_checkout(), Report(), [], 0
    try:
        with AccountingCluster(installation, "mode=report") as cluster:
            month.prepare(cluster)
            for records in sizes:
                month.add_jobs(cluster, FIRST_ID + jobs, FIRST_ID + records // 2 - 1)
                jobs = records // 2
                alone = sacct_alone(cluster)
                wall, cpu, megabytes, silence = report(cluster, records)
                print(f"{records:,} records: {wall:.1f} s, sacct alone {alone:.1f} s, own CPU {cpu:.1f} s")
                print(f"  the longest wait for progress was {silence:.1f} s", flush=True)
                limit = 10 * records / 100_000
                figures.at_most("seconds beyond sacct's own", wall - alone, limit)
                figures.at_most("seconds of its own CPU", cpu, limit)
                figures.at_most("MB of its own memory", megabytes, 300)
                costs.append(cpu / records)
    finally:
        shutil.rmtree(installation.prefix)
    if len(costs) > 1:
        figures.at_most("CPU for each record, the largest size over the smallest", costs[-1] / costs[0], 1.1)
    return figures.status


def main(words):
    if programs.have_nvml_plugin():
        return measure(sorted(map(int, words)) or [100_000, 1_000_000])
    root = chroots.make("trixie")
    script = f"""
        command -v make >/dev/null || apt-get install -y -qq make >/dev/null
        cd {chroots.copy_checkout(root)}
        make -s .venv/ready
        .venv/bin/python -m tests.bench.usage_report {shlex.join(words)}
    """
    return chroots.run(root, script).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
