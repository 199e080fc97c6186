"""Many runs, summed as they arrive. Its memory grows with the groups, not with the jobs. Pure."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from ..sizing import advice
from .progress import DAY, HOUR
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

JOBS = {"jobs": "GPU jobs", "shard_jobs": "shard jobs", "whole_gpu_jobs": "whole-GPU jobs"}


class Question(NamedTuple):
    key: str
    title: str
    among: str  # the jobs that it is about, as a key of JOBS
    found: str  # what is counted
    hours: str  # what the GPU-hours are


BREAKS = Question("over_budget", "Whom would enforcement break?", "shard_jobs", "over budget", "at risk")
SPARES = Question(
    "spare_shards", "Who asks for more shards than they use?", "shard_jobs", "with shards to spare", "to free"
)
FITS = Question(
    "fit_shards", "Which whole-GPU jobs would have fitted shards?", "whole_gpu_jobs", "would fit", "to free"
)
STOPPED = Question("ran_into_cap", "Whom did enforcement stop?", "shard_jobs", "ran into their cap", "spent")
IDLES = Question("idle", "Who held a GPU and never used it?", "jobs", "never used it", "idle")
QUESTIONS = (BREAKS, SPARES, FITS, STOPPED, IDLES)

# A group is these sums over its jobs, by their keys in JSON and CSV.
Group = dict[str, float]
SUMS = ["jobs", "no_reading", "gpu_hours", "shard_jobs", "whole_gpu_jobs"]
SUMS += [f"{question.key}_{unit}" for question in QUESTIONS for unit in ("jobs", "gpu_hours")]


class Report:
    def __init__(self, by: str, start: int, end: int) -> None:
        """`by` is the field of a job that names its group."""
        self.by, self.start, self.end = by, start, end
        self.total: Group = dict.fromkeys(SUMS, 0)
        self.groups: dict[str, Group] = defaultdict(lambda: dict.fromkeys(SUMS, 0))
        self._largest: dict[tuple[str, str | None], list[tuple[float, float, Run]]] = defaultdict(list)
        self._refused: set[tuple[int, int]] = set()
        self.doubts: Counter[str] = Counter()
        self.noted: Counter[str] = Counter()  # jobs, by the note that is about them
        # Peaks as a part of the budget, for shard jobs and for whole-GPU jobs.
        self.shard_peaks, self.gpu_peaks = [0] * (BINS + 1), [0] * (BINS + 1)
        # GPU-hours, by when the job ended: those that it held, and those that it could have spared.
        self.period = DAY * -(-(end - start) // (DAY * MOST_PERIODS)) if end - start > 2 * DAY else HOUR
        count = -(-(end - start) // self.period)
        self.held, self.spare = [0.0] * count, [0.0] * count

    def _answers(self, run: Run) -> list[tuple[Question, float]]:
        """The questions that the run answers, each with its GPU-hours."""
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
        name, held = getattr(run.job, self.by), run.gpu_hours
        sums = {"jobs": 1, "no_reading": run.peak is None, "gpu_hours": held}
        sums["shard_jobs" if run.shards else "whole_gpu_jobs"] = 1
        for question, hours in self._answers(run):
            sums[f"{question.key}_jobs"], sums[f"{question.key}_gpu_hours"] = 1, hours
            kept = run._replace(job=run.job._replace(steps=[], earlier=()))
            for whose, most in ((name, 1), (None, LISTED)):
                largest = self._largest[question.key, whose]
                bisect.insort(largest, (-hours, self.total["jobs"], kept))
                del largest[most:]
        for group in (self.total, self.groups[name]):
            for key, value in sums.items():
                group[key] += value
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
        self.held[when] += held
        self.spare[when] += run.spare_gpu_hours
        return run

    def largest(self, question: Question, group: str | None = None) -> list[Run]:
        """The runs that answer it with the most GPU-hours: one of a group, or LISTED of all."""
        return [run for *_, run in self._largest[question.key, group]]

    def ranked(self, question: Question) -> list[str]:
        """The groups that have an answer, by its GPU-hours."""
        names = (name for name, group in sorted(self.groups.items()) if group[f"{question.key}_jobs"])
        return sorted(names, key=lambda name: -self.groups[name][f"{question.key}_gpu_hours"])

    def notes(self, source: str) -> list[str]:
        notes = [f"Jobs with no reading: {self.total['no_reading']:,} of {self.total['jobs']:,}."]
        if self.total["no_reading"] and source == "sacct":
            needs = "AutoDetect=nvml (or rsmi) in gres.conf"
            notes.append(f"Slurm itself samples GPU memory only with {needs}, and not on MIG.")
        notes += [note.format(jobs) for note, jobs in self.noted.items() if jobs]
        return [*notes, f"Advice adds {advice.MARGIN_PERCENT}% to the peak. It is about memory, not compute."]
