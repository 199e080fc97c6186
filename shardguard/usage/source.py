"""Chooses where jobs and their peaks come from, and says so."""

from __future__ import annotations

import contextlib
import os
import pwd
import time
from collections.abc import Iterator

from ..errors import SetupError, SlurmError
from ..settings import Settings
from ..slurm.site import NotEnabled, Site
from . import accounting
from .cards import Cards
from .prometheus import Prometheus, PrometheusError
from .run import Run
from .series import Series


class Source:
    """Slurm's accounting lists the jobs wherever it can, since it knows what this user may see."""

    def __init__(self, site: Site, url: str | None, shards: int, progress: accounting.Progress) -> None:
        if not site.conf:
            raise SlurmError("this machine has no slurm.conf; set SLURM_CONF")
        self._conf, self._timeout, self._progress = site.conf, site.timeout, progress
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
        self._cards = Cards(site, settings, site.nodes(), shards)
        self._interval = accounting.interval(site.conf)
        self.name = "prometheus" if url else "sacct"

    def notes(self) -> list[str]:
        where = f"by `shardguard watch`, from {self._server.url}" if self._server else ""
        where = where or f"every {self._interval} s, from Slurm's accounting (gres/gpumem)"
        notes = [f"Peaks are sampled {where}, so a brief one can be missed."]
        if not self._has_jobs:
            notes.append(
                "Slurm does not record GPU jobs here, so failed and requeued ones are not told apart."
            )
            if self._conf.hides_jobs:
                notes.append(
                    "Under PrivateData=jobs a user sees only the jobs that bear their name, "
                    "and jobs have names only with `watch --publish-names`."
                )
        return notes

    def _only_user(self) -> str | None:
        """The one user whose jobs Slurm would show, if it would not show all."""
        if not self._conf.hides_jobs:
            return None
        try:
            name = pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            name = str(os.geteuid())
        return None if name in ("root", self._conf.get("SlurmUser").partition("(")[0]) else name

    def _series(self, server: Prometheus, start: int, end: int, only: int = 0) -> Series:
        series = Series(server, self._cards, (start, max(end, start + 1)), self._progress, only)
        if series.is_empty:
            raise PrometheusError(
                f"{server.url} has no series of `shardguard watch` in that period; have it scrape them"
            )
        return series

    def ended(self, start: int, end: int) -> Iterator[Run]:
        jobs = accounting.ended(start, end, self._timeout, self._progress)
        if not self._server:
            return (accounting.run_of(job, self._cards, self._interval) for job in jobs)
        series = self._series(self._server, start, end)
        return map(series.run_of, jobs) if self._has_jobs else series.runs(self._only_user(), running=False)

    def of_job(self, id: str, since: int) -> list[Run]:
        """`since` is how far back to look where Slurm cannot say when the job ran."""
        now = int(time.time())
        if self._server and not self._has_jobs:
            if not id.isdecimal():
                raise SlurmError(f"without Slurm's accounting, {id} cannot be found; give its $SLURM_JOB_ID")
            return list(self._series(self._server, since, now, int(id)).runs(self._only_user(), running=True))
        jobs = accounting.of_job(id, self._timeout)
        if not self._server or not jobs:
            return [accounting.run_of(job, self._cards, self._interval) for job in jobs]
        start, end = min(job.start for job in jobs), max(job.end or now for job in jobs)
        only = jobs[0].number if len({job.number for job in jobs}) == 1 else 0
        return list(map(self._series(self._server, start, end, only).run_of, jobs))
