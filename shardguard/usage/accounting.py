"""Slurm's accounting as the source."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator

from ..slurm import listing, sacct
from ..slurm.conf import SlurmConf
from ..slurm.sacct import JobRow
from . import progress

DAY = 86400
IDS_PER_QUERY = 1000
DEFAULT_INTERVAL = 30  # Slurm's
FIRST_RELEASE = (23, 2)
AUTODETECT = "AutoDetect=nvml (or rsmi) in gres.conf"


def days(start: int, end: int) -> Iterator[tuple[int, int]]:
    """Short queries bound the memory of sacct and of the servers, and stay within MaxQueryTimeRange."""
    return ((first, min(first + DAY, end)) for first in range(start, end, DAY))


def interval(conf: SlurmConf) -> int:
    """The seconds between samples, from JobAcctGatherFrequency=30 or task=30,energy=60."""
    found = re.search(r"(?:^|task=)(\d{1,9})(?:,|$)", conf.get("JobAcctGatherFrequency").lower())
    return int(found[1]) if found else DEFAULT_INTERVAL


def lacks_for_jobs(conf: SlurmConf) -> list[str]:
    """The settings that Slurm needs in order to record who had which GPUs and shards."""
    tres = {name.partition(":")[0] for name in conf.get("AccountingStorageTRES").lower().split(",")}
    wanted = {f"gres/{name}" for name in ("gpu", "shard") if name in conf.get("GresTypes").lower().split(",")}
    needs = {
        "AccountingStorageType=accounting_storage/slurmdbd": "slurmdbd" in conf.get("AccountingStorageType"),
        f"AccountingStorageTRES={','.join(sorted(wanted or ['gres/gpu']))}": bool(wanted) and wanted <= tres,
    }
    return [need for need, met in needs.items() if not met]


def lacks_for_peaks(conf: SlurmConf, timeout: float) -> list[str]:
    """What it needs in order to record their use too. A login node need not have gres.conf."""
    release = tuple(map(int, listing.release(timeout, "sinfo").split(".")))
    gather = conf.get("JobAcctGatherType").lower()
    needs = {
        "JobAcctGatherType=jobacct_gather/cgroup (or linux)": gather.endswith(("cgroup", "linux")),
        "a JobAcctGatherFrequency above 0": interval(conf) > 0,
        "JobAcctGatherParams without DisableGPUAcct": "disablegpu"
        not in conf.get("JobAcctGatherParams").lower(),
        "Slurm 23.02 or later": release >= FIRST_RELEASE,
    }
    return [*lacks_for_jobs(conf), *(need for need, met in needs.items() if not met)]


def selection(first: int, last: int) -> list[str]:
    """sacct's flags for the jobs that ran at any time in a period."""
    start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) for seconds in (first, last + 1))
    return ["--state=RUNNING", f"--starttime={start}", f"--endtime={end}"]


def _with_all_steps(jobs: list[JobRow], timeout: float) -> Iterator[JobRow]:
    """Asks for these runs again, by id. One that was purged meanwhile has no steps, and so no reading."""
    for first in range(0, len(jobs), IDS_PER_QUERY):
        wanted = {(job.number, job.start, job.end): job for job in jobs[first : first + IDS_PER_QUERY]}
        for job in sacct.jobs(timeout, f"--jobs={','.join(str(number) for number, *_ in wanted)}"):
            if wanted.pop((job.number, job.start, job.end), None):
                yield job
        yield from wanted.values()


def ended(start: int, end: int, timeout: float) -> Iterator[JobRow]:
    """The runs that ended after `start`, and by `end`."""
    count = 0
    for first, last in days(start, end):
        progress.show(count, "sacct", (first - start) / (end - start))
        older = []  # sacct leaves out their steps that ended before this day, which may have had the peak
        for job in sacct.jobs(timeout, *selection(first, last)):
            if first < job.end <= last:
                count += 1
                if job.start <= first:
                    older.append(job._replace(steps=[]))
                else:
                    yield job
        yield from _with_all_steps(older, timeout)
