"""Script habits under the default line: no script can tell that shardguard is there, or lose its cap."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.jobs.everyday.habit_jobs import MEMORY, NODES, SHARDS, Site
from tests.jobs.everyday.habit_programs.probe import BLOCK, WANTED
from tests.jobs.everyday.habit_tools import HAS_32_BITS
from tests.jobs.everyday.habits import CAPPED, FREE, HABITS, HELD

BUDGET = MEMORY // SHARDS
CAP = BUDGET - 512  # PyTorch's, which leaves room for its context
USUAL = re.compile(
    r"^this job has |; ask for --gres=|^(sampled )?peak "
)  # the notice, a refusal and the receipt
NAMES = [name for name, habit in HABITS.items() if HAS_32_BITS or habit.needs != "i386"]


@pytest.fixture(scope="module")
def runs(request, start_module_cluster, public_module_path):
    """Starts the job and the control of each selected test, and gives a function that waits for a pair."""
    selected = [item.callspec.params["name"] for item in request.session.items if item.path == request.path]
    habits = {name: HABITS[name] for name in selected}
    kinds = {bool(habit.task_prolog) for habit in habits.values()}
    sites = {kind: Site(start_module_cluster, public_module_path, kind) for kind in kinds}
    pool = ThreadPoolExecutor(2 * NODES * SHARDS)
    # Those with tools to install go first, so that the others run meanwhile.
    started = {
        name: [
            pool.submit(sites[bool(habit.task_prolog)].run, habit, opted_out) for opted_out in (False, True)
        ]
        for name, habit in sorted(habits.items(), key=lambda item: not item[1].needs)
    }
    yield lambda name: [run.result() for run in started[name]]
    pool.shutdown(cancel_futures=True)


def check_control(habit, control):
    assert control.status == 0 and habit.shows in control.output
    assert [report["taken"] for report in control.reports] == [WANTED] * habit.probes
    assert control.peak > WANTED


def check_outcome(habit, job):
    assert len(job.reports) == habit.probes
    for report in job.reports:
        if habit.outcome == FREE:
            assert report == {"taken": WANTED, "library": False, "hook": False, "variables": []}
        elif habit.outcome == CAPPED:
            assert not report["library"] and CAP - 2 * BLOCK < report["taken"] <= CAP
        else:
            assert report["library"] and report["hook"] == (habit.outcome == HELD)
            assert BUDGET - 2 * BLOCK < job.peak <= BUDGET


@pytest.mark.parametrize("name", NAMES)
def test_a_habit_works_as_in_an_opted_out_job_and_keeps_the_cap(runs, installation, name):
    habit, (job, control) = HABITS[name], runs(name)
    for title, run in (("job", job), ("control", control)):
        print(f"==== {title}: {run._replace(output='')}\n{run.output[-3000:]}")
    check_control(habit, control)

    expected, hook = control.output, installation.packages / "shardguard/hook/site"
    for usual, instead in habit.differs:
        expected = expected.replace(usual, instead.format(library=installation.guard, hook=hook))
    assert (job.status, job.output) == (0, expected)
    check_outcome(habit, job)

    unusual = [line for line in job.told if not USUAL.search(line)]
    assert len(unusual) == bool(habit.told) and all(re.search(habit.told, line) for line in unusual), unusual
