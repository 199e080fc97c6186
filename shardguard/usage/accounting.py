"""Slurm's accounting as the source."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator

from ..slurm import listing, sacct
from ..slurm.conf import SlurmConf
from ..slurm.sacct import JobRow
from ..state.account import Account
from .progress import HOUR, days

IDS_PER_QUERY = 1000
CONTINUED = ("REQUEUED", "RESIZING")  # the states of a run that is not the job's last


def interval(conf: SlurmConf) -> int:
    """The seconds between samples, from JobAcctGatherFrequency=30 or task=30,energy=60; else 0."""
    setting = conf.get("JobAcctGatherFrequency").lower() or "30"  # Slurm's default
    found = re.search(r"(?:^|task=)(\d{1,9})(?:,|$)", setting)
    return int(found[1]) if found else 0


def lacks_for_jobs(conf: SlurmConf) -> list[str]:
    """The settings that Slurm needs in order to record who had which GPUs and shards."""
    tres = {name.partition(":")[0] for name in conf.get("AccountingStorageTRES").lower().split(",")}
    wanted = {f"gres/{name}" for name in ("gpu", "shard") if name in conf.get("GresTypes").lower().split(",")}
    needs = {
        "AccountingStorageType=accounting_storage/slurmdbd": conf.has_slurmdbd,
        f"AccountingStorageTRES={','.join(sorted(wanted or ['gres/gpu']))}": bool(wanted) and wanted <= tres,
    }
    return [need for need, met in needs.items() if not met]


def lacks_for_samples(conf: SlurmConf, timeout: float) -> list[str]:
    """What it needs in order to record their use too. A login node need not have gres.conf."""
    release = tuple(map(int, listing.release(timeout, "sinfo").split(".")))
    gather, params = conf.get("JobAcctGatherType").lower(), conf.get("JobAcctGatherParams").lower()
    tres, for_jobs = {*conf.get("AccountingStorageTRES").lower().split(",")}, lacks_for_jobs(conf)
    needs = {
        "AccountingStorageTRES with a plain gres/gpu": bool(for_jobs or tres & {"gres/gpu", "gres/gpumem"}),
        "JobAcctGatherType=jobacct_gather/cgroup (or linux)": gather.endswith(("cgroup", "linux")),
        "a JobAcctGatherFrequency with task= above 0": interval(conf) > 0,
        "JobAcctGatherParams without DisableGPUAcct": "disablegpu" not in params,
        "Slurm 23.02 or later": release >= (23, 2),
    }
    return [*for_jobs, *(need for need, met in needs.items() if not met)]


def selection(first: int, last: int) -> list[str]:
    """sacct's flags for the jobs that ran at any time in a period."""
    start, end = (time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) for seconds in (first, last + 1))
    return ["--state=RUNNING,REQUEUED", f"--starttime={start}", f"--endtime={end}"]


def _with_accounts(row: JobRow, accounts: Iterable[Account]) -> JobRow:
    """Keeps those of this run. They tell its shards too, where AccountingStorageTRES leaves those out."""
    start = row.start or row.submit  # Slurm 22.05 can lose the start of a run that is requeued at once
    own = [one for one in accounts if one.job == row.number and start <= one.start <= row.end]
    if 0 < row.start < row.end:  # the next run can start in the second in which this one ends
        own = [one for one in own if one.start < row.end]
    if row.earlier and row.earlier[-1].state == "RESIZING":  # to a node, that is the same run
        own += row.earlier[-1].accounts
    if own and not row.had_gpus:
        shards = max(one.shards * (one.gpus or 1) for one in own) * row.node_count
        row = row._replace(start=row.start or own[0].start, held=sacct.Held(shards, 0, own[0].type))
    return row._replace(accounts=own)


def _linked(rows: Iterable[JobRow]) -> Iterator[JobRow]:
    """Gives each run its earlier ones. Slurm reuses ids, but submits a job's next run as the last ends."""
    by_number: dict[int, list[JobRow]] = {}
    for row in sorted(rows, key=lambda row: row.submit):
        by_number.setdefault(row.number, []).append(row)
    for runs in by_number.values():
        # slurmdbd lets the agent write only to a job's latest row.
        accounts = [one for row in runs for one in row.accounts]
        last: JobRow | None = None
        for row in runs:
            is_soon = last and last.uid == row.uid and row.submit - last.end <= HOUR
            if last and is_soon and (last.state in CONTINUED or last.name == row.name):
                row = row._replace(earlier=(*last.earlier, last))
            yield (last := _with_accounts(row, accounts))


def of_job(id: str, timeout: float) -> list[JobRow]:
    """The runs of the newest job with this id. Its tasks or parts were submitted together."""
    rows = sorted(_linked(sacct.jobs(timeout, f"--jobs={id}")), key=lambda row: row.submit)
    first = (*rows[-1].earlier, rows[-1])[0] if rows else None
    return [row for row in rows if first and row.uid == first.uid and row.submit >= first.submit - 1]


def _in_full(jobs: list[JobRow], timeout: float) -> Iterator[JobRow]:
    """Asks for these runs again, by id. One that was purged meanwhile has no steps."""
    for first in range(0, len(jobs), IDS_PER_QUERY):
        wanted = {(job.number, job.submit): job for job in jobs[first : first + IDS_PER_QUERY]}
        for job in _linked(sacct.jobs(timeout, f"--jobs={','.join(str(number) for number, *_ in wanted)}")):
            if wanted.pop((job.number, job.submit), None):
                yield job
        yield from wanted.values()


def ended(start: int, end: int, timeout: float) -> Iterator[JobRow]:
    """The runs on GPUs that ended after `start`, and by `end`."""
    count, seen = 0, bytearray(1 << 24)  # by job id; where two ids share a byte, it costs only a query
    for first, last in days(start, end, "sacct", lambda: count):  # noqa: B023
        again = []
        for job in sacct.jobs(timeout, *selection(first, last)):
            if not first < job.end <= last:
                continue
            job, slot = _with_accounts(job, job.accounts) if job.accounts else job, job.number % len(seen)
            # sacct leaves out the steps and the runs that ended before the period, and those still to come.
            has_past = job.start <= first or job.submit <= start + HOUR or seen[slot]
            has_future = job.state in CONTINUED or (job.held.shards and job.state != "COMPLETED")
            if (has_past and job.had_gpus) or (has_future and not job.accounts):
                again.append(job._replace(steps=[]))
            elif job.had_gpus:
                yield job
            count, seen[slot] = count + job.had_gpus, True
        yield from (job for job in _in_full(again, timeout) if job.had_gpus)
