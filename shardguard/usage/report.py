"""Many runs, summed as they arrive. Its memory grows with the groups, not with the jobs. Pure."""

from __future__ import annotations

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..sizing import advice
from .accounting import AUTODETECT, DAY
from .run import IDLE, Run

LISTED = 10  # jobs under each question
BINS = 10  # of a histogram, from 0 to 100%; one more holds what is above
MOST_PERIODS = 60

# Notes on so many jobs.
UNSIZED = (
    "Jobs on a GPU of unknown size: {:,}. `shardguard setup` finds gpu_memory=. "
    "Where a node's GPUs differ, AccountingStorageTRES must name their types."
)
UNADVISED = "Other jobs that get no advice: {:,}; `shardguard usage JOBID` says why."
GREEDY = "Jobs over budget that may just take less under a cap, as JAX, TensorFlow and vLLM do: {:,}."
CLOSE = "Shard jobs within budget but close to their cap, which may break too: {:,}."
UNNOTED = "Shard jobs whose refusals are unknown, for lack of a note or of the driver layer: {:,}."
EXEMPT = "Jobs over budget that the site exempts, and that are left out: {:,}."


class Question(NamedTuple):
    key: str
    title: str
    among: str  # the jobs that it is about
    found: str  # what is counted
    hours: str  # what the GPU-hours are


BREAKS = Question("over_budget", "Whom would enforcement break?", "shard jobs", "over budget", "at risk")
SPARES = Question(
    "spare_shards", "Who asks for more shards than they use?", "shard jobs", "with shards to spare", "to free"
)
FITS = Question(
    "fit_shards", "Which whole-GPU jobs would have fitted shards?", "whole-GPU jobs", "would fit", "to free"
)
STOPPED = Question("ran_into_cap", "Whom did enforcement stop?", "shard jobs", "ran into their cap", "spent")
IDLES = Question("idle", "Who held a GPU and never used it?", "GPU jobs", "never used it", "idle")
QUESTIONS = (BREAKS, SPARES, FITS, STOPPED, IDLES)


@dataclass
class Tally:
    """The jobs that answer one question."""

    among: int = 0
    jobs: int = 0
    gpu_hours: float = 0
    heap: list[tuple[float, int, Run]] = field(default_factory=list)

    def add(self, run: Run, hours: float, keep: int) -> None:
        self.jobs += 1
        self.gpu_hours += hours
        heapq.heappush(self.heap, (hours, -self.jobs, run))
        if len(self.heap) > keep:
            heapq.heappop(self.heap)

    @property
    def largest(self) -> list[Run]:
        """By GPU-hours."""
        return [run for *_, run in sorted(self.heap, reverse=True)]


@dataclass
class Group:
    name: str
    keep: int = 1
    jobs: int = 0
    unread: int = 0
    gpu_hours: float = 0
    tallies: dict[Question, Tally] = field(default_factory=lambda: {one: Tally() for one in QUESTIONS})

    def add(self, run: Run, answers: list[tuple[Question, float]]) -> None:
        """`answers` are the questions that the run answers, each with its GPU-hours."""
        self.jobs += 1
        self.unread += run.peak is None
        self.gpu_hours += run.gpu_hours
        for question in (BREAKS, STOPPED, SPARES, IDLES) if run.shards else (FITS, IDLES):
            self.tallies[question].among += 1
        for question, hours in answers:
            self.tallies[question].add(run, hours, self.keep)


class Report:
    def __init__(self, by: str, start: int, end: int) -> None:
        """`by` is the field of a job that names its group."""
        self.by, self.start, self.end = by, start, end
        self.total = Group("", keep=LISTED)
        self.groups: dict[str, Group] = {}
        self._refused: set[tuple[int, int]] = set()
        self.doubts: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()  # jobs, by the note that is about them
        # Peaks as a part of the budget, for shard jobs and for whole-GPU jobs.
        self.shard_peaks, self.gpu_peaks = [0] * (BINS + 1), [0] * (BINS + 1)
        # GPU-hours, by when the job ended: those that it held, and those that it could have spared.
        self.period = DAY * -(-(end - start) // (DAY * MOST_PERIODS)) if end - start > 2 * DAY else 3600
        count = -(-(end - start) // self.period)
        self.held, self.spare = [0.0] * count, [0.0] * count

    def _answers(self, run: Run) -> list[tuple[Question, float]]:
        answers = []
        if run.verdict == advice.SPARE:
            answers.append((SPARES if run.shards else FITS, run.spare_gpu_hours))
        elif run.verdict == IDLE or (run.verdict == advice.OVER and not run.exempt):
            answers.append((IDLES if run.verdict == IDLE else BREAKS, run.gpu_hours))
        job = (run.job.number, (*run.job.earlier, run.job)[0].submit) if run.refused else None
        if job and job not in self._refused:  # a requeued job counts once
            self._refused.add(job)
            answers.append((STOPPED, run.gpu_hours))
        return answers

    def add(self, run: Run) -> Run:
        """Returns the run, so that a caller can print each as it passes."""
        if answers := self._answers(run):  # then it may be kept
            run = run._replace(job=run.job._replace(steps=[], earlier=()))
        name = getattr(run.job, self.by)
        if name not in self.groups:
            self.groups[name] = Group(name)
        self.groups[name].add(run, answers)
        self.total.add(run, answers)
        if run.doubt:
            self.doubts[run.doubt] += 1
        self.noted[UNSIZED] += run.doubt == "unknown_gpu"
        self.noted[UNADVISED] += bool(run.peak) and run.doubt not in ("", "unknown_gpu")
        self.noted[GREEDY] += run.verdict == advice.OVER and run.doubt == "fills" and not run.exempt
        self.noted[CLOSE] += run.verdict == advice.CLOSE and run.shards > 0
        self.noted[UNNOTED] += run.shards > 0 and run.refused is None
        self.noted[EXEMPT] += run.exempt
        if run.kind and run.kind.supposed:
            self.noted[f"GPUs without shards are judged as if each had {run.kind.shards} (--shards)."] += 1
        if run.peak and (budget := run.budget):
            peaks = self.shard_peaks if run.shards else self.gpu_peaks
            peaks[min((run.peak * BINS - 1) // budget, BINS)] += 1
        when = min(max(run.job.end - self.start - 1, 0) // self.period, len(self.held) - 1)
        self.held[when] += run.gpu_hours
        self.spare[when] += run.spare_gpu_hours
        return run

    def ranked(self, question: Question) -> list[tuple[str, Tally]]:
        """The groups that have an answer, by its GPU-hours."""
        tallies = [(name, group.tallies[question]) for name, group in sorted(self.groups.items())]
        return sorted((pair for pair in tallies if pair[1].jobs), key=lambda pair: -pair[1].gpu_hours)

    def notes(self, source: str) -> list[str]:
        total = self.total
        notes = [f"Jobs with no reading: {total.unread:,} of {total.jobs:,}."]
        if total.unread and source == "sacct":
            notes.append(f"Slurm itself samples GPU memory only with {AUTODETECT}, and not on MIG.")
        notes += [note.format(jobs) for note, jobs in self.noted.items() if jobs]
        return [*notes, f"Advice adds {advice.MARGIN_PERCENT}% to the peak. It is about memory, not compute."]
