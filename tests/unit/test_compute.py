"""What `check --job` concludes from two workers' progress. The simulated GPU runs no kernels to show that."""

import pytest

from shardguard.check import probe
from shardguard.check.job import NotChecked


class Scripted:
    """A worker that finishes `pace` kernels between two questions."""

    def __init__(self, time_slice, pace):
        self.answers, self.pace, self.left = {"try_kernel": True, "time_slice": time_slice}, pace, 0

    def ask(self, question, *arguments):
        if question == "launch":
            self.left = arguments[0]
        elif question == "unfinished":
            self.answers[question], self.left = self.left, max(self.left - self.pace, 0)
        return self.answers.get(question)


@pytest.mark.parametrize(
    ("paces", "level", "said"),
    [
        ((10, 30), "ok", "honours time slices: under time slices of 1024 and 3072 microseconds, two"),
        ((10, 30), "ok", "finished 60 and 180 kernels"),  # and none from the time when one was alone
        ((30, 30), "warning", "does not honour"),
        ((30, 10), "warning", "does not honour"),
        ((0, 30), "warning", "does not honour"),
    ],
)
def test_only_a_division_like_that_of_the_slices_passes(paces, level, said):
    found = probe.judge_slices([Scripted(*pair) for pair in zip(probe.SLICES, paces)])
    assert found[0] == level and said in found[1]


@pytest.mark.parametrize(
    ("slices", "paces", "said"),
    [((1024, 3072), (70, 200), "too few kernels"), ((2048, 6144), (10, 30), "got 2048 and 6144")],
)
def test_a_trial_that_was_not_as_planned_gives_no_verdict(slices, paces, said):
    with pytest.raises(NotChecked, match=said):
        probe.judge_slices([Scripted(*pair) for pair in zip(slices, paces)])
