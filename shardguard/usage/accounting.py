"""Slurm's accounting as the source."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator

from ..slurm import listing, sacct
from ..slurm.conf import SlurmConf
from ..slurm.sacct import JobRow
from . import steps
from .cards import Cards
from .run import Run, judged

DAY = 86400
IDS_PER_QUERY = 1000
DEFAULT_INTERVAL = 30  # Slurm's
FIRST_RELEASE = (23, 2)
AUTODETECT = "AutoDetect=nvml (or rsmi) in gres.conf"

# Told what is being done, and the part of it that is done, from 0 to 1.
Progress = Callable[[str, float], None]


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


def _has_gpus(job: JobRow) -> bool:
    return bool(job.start and (job.held.shards or job.held.gpus))


def _with_all_steps(jobs: list[JobRow], timeout: float) -> Iterator[JobRow]:
    """Asks for these runs again, by id. One that was purged meanwhile has no steps, and so no reading."""
    for first in range(0, len(jobs), IDS_PER_QUERY):
        wanted = {(job.number, job.start, job.end): job for job in jobs[first : first + IDS_PER_QUERY]}
        for job in sacct.records(timeout, f"--jobs={','.join(str(number) for number, *_ in wanted)}"):
            if wanted.pop((job.number, job.start, job.end), None):
                yield job
        yield from wanted.values()


def _ended_within(first: int, last: int, timeout: float) -> Iterator[JobRow]:
    """sacct leaves out the steps that ended before the period, and the peak may be in one of those."""
    older = []
    for job in sacct.records(timeout, *selection(first, last)):
        if first < job.end <= last:
            if job.start <= first and _has_gpus(job):
                older.append(job._replace(steps=[]))
            else:
                yield job
    yield from _with_all_steps(older, timeout)


def ended(start: int, end: int, timeout: float, progress: Progress) -> Iterator[JobRow]:
    """The runs on GPUs that ended after `start`, and by `end`."""
    count = 0
    for first, last in days(start, end):
        done = (first - start) / (end - start)
        progress(f"read {count:,} jobs from sacct", done)
        for job in _ended_within(first, last, timeout):
            count += 1
            if not count % 1000:
                progress(f"read {count:,} jobs from sacct", done)
            if _has_gpus(job):
                yield job


def of_job(id: str, timeout: float) -> list[JobRow]:
    """Its runs on GPUs: those of every task of an array, and of every part of a heterogeneous job."""
    return list(filter(_has_gpus, sacct.records(timeout, f"--jobs={id}")))


def gpus_per_node(job: JobRow, shards_per_gpu: int) -> int:
    """Slurm puts a job's shards on one GPU of a node, unless the site lets them span several."""
    if job.held.shards:
        return -(-job.held.shards // (job.node_count * shards_per_gpu)) if shards_per_gpu else 1
    return -(-job.held.gpus // job.node_count)


def run_of(job: JobRow, cards: Cards, seconds_between_samples: int) -> Run:
    kind = cards.of(job)
    gpus = gpus_per_node(job, kind.shards if kind else 0)
    return judged(job, kind, steps.reading(job, gpus, seconds_between_samples), gpus, cards.settings)
