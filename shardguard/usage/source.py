"""Chooses where jobs and their peaks come from, and says so."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from ..errors import SetupError, SlurmError
from ..settings import Settings
from ..slurm import sacct
from ..slurm.api import user_name
from ..slurm.site import NotEnabled, Site
from . import accounting, steps
from .cards import Cards
from .prometheus import Prometheus
from .run import Run, gpus_per_node, judged
from .series import Series


class Source:
    """Slurm's accounting lists the jobs wherever it can, since it knows what this user may see."""

    def __init__(self, site: Site, url: str | None, supposed_shards: int) -> None:
        if not site.conf:
            raise SlurmError("this machine has no slurm.conf; set SLURM_CONF")
        self._conf, self._timeout = site.conf, site.timeout
        self._server = Prometheus(url, site.timeout) if url else None
        self._has_jobs = not accounting.lacks_for_jobs(site.conf)
        if not url and (lacks := accounting.lacks_for_peaks(site.conf, site.timeout)):
            raise SetupError(
                "Slurm does not record GPU memory here. It needs:"
                + "".join(f"\n  {need}" for need in (*lacks, accounting.AUTODETECT))
                + "\nOr run `shardguard watch` on the GPU nodes, and give --prometheus URL."
            )
        settings = Settings()
        with contextlib.suppress(NotEnabled):
            settings = site.settings()
        self._cards = Cards(site, settings, supposed_shards)
        self._interval = accounting.interval(site.conf)
        self.name = "prometheus" if url else "sacct"

    def notes(self) -> list[str]:
        where = f"every {self._interval} s, from Slurm's accounting (gres/gpumem)"
        if self._server:
            where = f"by `shardguard watch`, from {self._server.url}"
        notes = [f"Peaks are sampled {where}, so a brief one can be missed."]
        if not self._has_jobs:
            notes.append("Slurm does not record GPU jobs here, so failed and requeued ones look like any.")
        if not self._has_jobs and self._conf.hides_jobs:
            notes.append("Under PrivateData=jobs a user sees their jobs only with `watch --publish-names`.")
        return notes

    def _only_user(self) -> str | None:
        """The one user whose jobs Slurm would show, if it would not show all."""
        name, admins = user_name(os.geteuid()), ("root", self._conf.get("SlurmUser").partition("(")[0])
        return name if self._conf.hides_jobs and name not in admins else None

    def _from_steps(self, job: sacct.JobRow) -> Run:
        kind = self._cards.of(job)
        gpus = gpus_per_node(job, kind)
        return judged(job, kind, steps.reading(job, gpus, self._interval), gpus, self._cards.settings)

    def ended(self, start: int, end: int) -> Iterator[Run]:
        jobs = accounting.ended(start, end, self._timeout)
        if not self._server:
            return map(self._from_steps, jobs)
        series = Series(self._server, self._cards, start, end)
        return map(series.run_of, jobs) if self._has_jobs else series.runs(self._only_user(), running=False)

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
        jobs = list(sacct.jobs(self._timeout, f"--jobs={id}"))
        if not self._server or not jobs:
            return map(self._from_steps, jobs)
        start, end = min(job.start for job in jobs), max(job.end or now for job in jobs)
        only = jobs[0].number if len({job.number for job in jobs}) == 1 else 0
        return map(Series(self._server, self._cards, start, end, only).run_of, jobs)
