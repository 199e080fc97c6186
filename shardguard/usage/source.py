"""Chooses where jobs and their peaks come from, and says so."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator

from ..errors import SetupError, SlurmError
from ..settings import Settings
from ..sizing import advice
from ..slurm import listing, sacct
from ..slurm.api import user_name
from ..slurm.site import NotEnabled, Site
from ..state.account import NOTE
from . import accounting, noted, steps
from .cards import Cards
from .prometheus import Prometheus
from .run import IDLE, Run, gpus_per_node, judged, with_earlier
from .series import Series

NOTE_DELAY = 360  # seconds after a job's end, by which the agent has written its note
PATIENCE = 20  # seconds for which `usage JOBID` waits for it


class Source:
    """Slurm's accounting lists the jobs wherever it can, since it knows what this user may see."""

    def __init__(self, site: Site, url: str | None, supposed_shards: int) -> None:
        if not site.conf:
            raise SlurmError("this machine has no slurm.conf; set SLURM_CONF")
        self._conf, self._timeout = site.conf, site.timeout
        self._server = Prometheus(url, site.timeout) if url else None
        self._has_jobs = not url or not accounting.lacks_for_jobs(site.conf)
        if not url and not site.conf.has_slurmdbd:
            raise SetupError(
                "Slurm keeps no record of ended jobs here. It needs:"
                + "".join(f"\n  {need}" for need in accounting.lacks_for_jobs(site.conf))
                + "\nOr run `shardguard watch` on the GPU nodes, and give --prometheus URL."
            )
        settings, self._writes_notes = Settings(), False
        with contextlib.suppress(NotEnabled):
            settings = site.settings()
            self._writes_notes = settings.note
        self._cards = Cards(site, settings, supposed_shards)
        self._interval = accounting.interval(site.conf)
        self.name = "prometheus" if url else "sacct"

    def notes(self) -> list[str]:
        where = f"every {self._interval} s, from Slurm's accounting (gres/gpumem)"
        missed = "a spike or managed memory" if self._server else "a spike, a daemon or managed memory"
        if self._server:
            where = f"by `shardguard watch`, from {self._server.url}"
        notes = [f"Peaks are sampled {where} for jobs without a note, and can miss {missed}."]
        if not self._server and (lacks := accounting.lacks_for_samples(self._conf, self._timeout)):
            notes = [f"Slurm records the GPU use of jobs without a note only with: {'; '.join(lacks)}."]
        if not self._has_jobs:
            notes.append("Slurm does not record GPU jobs here, so failed and requeued ones look like any.")
        if not self._has_jobs and self._conf.hides_jobs:
            notes.append("Under PrivateData=jobs a user sees their jobs only with `watch --publish-names`.")
        return notes

    def _only_user(self) -> str | None:
        """The one user whose jobs Slurm would show, if it would not show all."""
        name, admins = user_name(os.geteuid()), ("root", self._conf.get("SlurmUser").partition("(")[0])
        return name if self._conf.hides_jobs and name not in admins else None

    def _sampled(self, job: sacct.JobRow, series: Series | None) -> Run:
        watched = series.run_of(job) if series else None
        if watched and watched.peak:
            return watched
        kind = self._cards.of(job)
        gpus = gpus_per_node(job, kind)
        run = judged(job, kind, steps.reading(job, gpus, self._interval, kind), gpus, self._cards.settings)
        return watched if watched and run.verdict != IDLE else run

    def _alone(self, job: sacct.JobRow, series: Series | None) -> Run:
        if job.accounts:
            return noted.run_of(job, self._cards)
        run = self._sampled(job, series)
        is_owed = self._writes_notes and job.held.shards
        is_due = is_owed and time.time() - job.end < NOTE_DELAY
        # Slurm sums a task's descendants, under every ProctrackType and JobAcctGatherType, so not a daemon.
        if not (job.end and (job.note.startswith(NOTE) or is_due or (is_owed and not series))):
            return run
        verdict = {advice.SPARE: advice.FITS, IDLE: advice.UNKNOWN}.get(run.verdict, run.verdict)
        doubt = "note_due" if is_due else "no_note" if run.doubt in ("", IDLE) else run.doubt
        return run._replace(doubt=doubt, verdict=verdict, enough=None)

    def _run(self, job: sacct.JobRow, series: Series | None) -> Run:
        earlier = (self._alone(row, series) if row.had_gpus else None for row in job.earlier)
        return functools.reduce(with_earlier, earlier, self._alone(job, series))

    def ended(self, start: int, end: int) -> Iterator[Run]:
        series = Series(self._server, self._cards, start, end) if self._server else None
        if series and not self._has_jobs:
            return series.runs(self._only_user(), running=False)
        return (self._run(job, series) for job in accounting.ended(start, end, self._timeout))

    def _is_behind(self, id: str, rows: list[sacct.JobRow]) -> bool:
        fresh = [row for row in rows if self._writes_notes and row.start and time.time() < row.end + PATIENCE]
        unnoted = [row for row in fresh if noted.lacks_a_line(row)]
        if rows and all(row.end for row in rows) and not unnoted:
            return False  # without asking the controller
        ended = listing.just_ended(self._timeout, id)
        if not rows:  # slurmdbd's own PrivateData may hide another user's job for good
            return any(os.geteuid() in (0, one.uid) for one in ended)
        has_shards = any(row.held.shards for row in unnoted) or any("shard" in one.asked for one in ended)
        return bool(ended) and (has_shards or not all(row.end for row in rows))

    def of_job(self, id: str, since: int) -> Iterator[Run]:
        """Of every task of an array, and every part of a heterogeneous job.

        `since` is how far back to look where Slurm cannot say when the job ran.
        """
        now = int(time.time())
        if self._server and not self._has_jobs:
            if not id.isdecimal():
                raise SlurmError(f"without Slurm's accounting, {id} cannot be found; give its $SLURM_JOB_ID")
            series = Series(self._server, self._cards, since, now, int(id))
            return series.runs(self._only_user(), running=True)
        # A workflow tool asks as soon as its job has ended, and slurmdbd and the note are seconds behind.
        deadline = time.time() + PATIENCE
        while self._is_behind(id, rows := accounting.of_job(id, self._timeout)) and time.time() < deadline:
            time.sleep(1)
        jobs, watched = [row for row in rows if row.had_gpus], None
        if self._server and jobs:
            start, end = min(job.start for job in jobs), max(job.end or now for job in jobs)
            only = jobs[0].number if len({job.number for job in jobs}) == 1 else 0
            watched = Series(self._server, self._cards, start, end, only)
        return (self._run(job, watched) for job in jobs)
