"""The results: a line for each as it comes, and at the end a table in Markdown."""

import collections
import time
from typing import NamedTuple

from tests.hardware.table import TABLE, Group

PASSED, FAILED, UNCLEAR, NOT_RUN, NOT_REACHED = "passed", "FAILED", "unclear", "not run", "not reached"
OUTCOMES = (PASSED, FAILED, UNCLEAR, NOT_RUN, NOT_REACHED)


class Result(NamedTuple):
    outcome: str
    reason: str = ""
    figures: tuple = ()


def _line(text):
    return " ".join(text.split())[:300]


class Report:
    """`folder` gets results.txt, with all that is printed, and details.txt, with each check's output."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._start = folder, time.monotonic()
        self._results: dict[str, tuple[Group, Result]] = {}
        self.title, self._faults = "shardguard", []
        for name in ("results.txt", "details.txt"):
            (folder / name).write_text("")

    def _append(self, name, text):
        with open(self._folder / name, "a", errors="replace") as file:
            print(text, file=file)

    def say(self, text):
        self._append("results.txt", text)
        print(text, flush=True)

    def fault(self, text):
        """One that is no single check's."""
        self._faults.append(f"- **{_line(text)}**")
        self.say(text)

    def expect(self, name, group):
        self._results[name] = group, Result(NOT_REACHED)

    def result_of(self, name):
        return self._results[name][1]

    def add(self, name, result, details):
        self._results[name] = self._results[name][0], result
        self._append("details.txt", f"######## {name}: {result.outcome}\n{details}")
        notes = "; ".join(filter(None, (_line(result.reason), *result.figures)))
        self.say(f"{time.monotonic() - self._start:4.0f} s  {result.outcome:8} {name}{notes and ': '}{notes}")

    def _rows(self):
        yield f"| Checks | {' | '.join(OUTCOMES).lower()} |\n|---|{'---|' * len(OUTCOMES)}"
        for group in TABLE:
            counts = collections.Counter(found.outcome for of, found in self._results.values() if of is group)
            if counts:
                yield f"| {group.title} | {' | '.join(str(counts[outcome] or '') for outcome in OUTCOMES)} |"

    def _notes(self):
        yield from self._faults
        results = {name: result for name, (_, result) in self._results.items()}
        for name, result in results.items():
            yield from (f"- {figure}" for figure in result.figures)
            if result.outcome in (FAILED, UNCLEAR):
                yield f"- **{result.outcome}** `{name}`: {_line(result.reason)}"
        reasons = (_line(result.reason) for result in results.values() if result.outcome == NOT_RUN)
        for reason, count in collections.Counter(reasons).most_common():
            yield f"- {count} not run: {reason}"

    def finish(self):
        """Prints the table. True if some check passed, and every other was one that cannot run here."""
        outcomes = {result.outcome for _, result in self._results.values()}
        title = f"{self.title}; {time.monotonic() - self._start:.0f} s"
        self.say("\n".join(["", title, "", *self._rows(), "", *self._notes()]))
        if not outcomes & {PASSED, FAILED}:
            self.say("\nNo check ran, so nothing is known of this machine's GPUs.")
        print(f"\nThis is in {self._folder}/results.txt, and each check's output in details.txt.")
        return outcomes - {NOT_RUN} == {PASSED} and not self._faults
