"""The budgets add up: the card has room for all of them at once."""

import contextlib
from subprocess import PIPE

from tests.guard.job import CHANNELS
from tests.hardware import machine

DRIVER = (machine.PROGRAMS / "driver.py").read_text()
GRAIN = 4  # MiB: a budget is not a multiple of the 2 MiB in which the kernel gives memory


def test_with_every_other_shard_filled_the_last_job_gets_its_whole_share(node, figure):
    budget = node.card.budget
    command = ["srun", "-u", "--gres=shard:1", machine.PLAIN_PYTHON, "-c", DRIVER, "greedy", str(2 * budget)]
    with contextlib.ExitStack() as running:

        def fill(count):
            """The id of each job's process, once all have been refused."""
            options = {"stdin": PIPE, "stderr": None}
            jobs = [running.enter_context(node.cluster.popen(*command, **options)) for _ in range(count)]
            lines = [job.stdout.readline() for job in jobs]
            assert all(lines), f"{lines.count('')} of {count} jobs ended with an error"
            return list(map(int, lines))

        pids = fill(node.gpu.shards - 1) + fill(1)
        *others, last = map(machine.held_by_process(node.gpu).__getitem__, pids)
    figure(
        f"Of budgets of {budget} MiB, {len(others)} greedy jobs got {min(others):.0f} to {max(others):.0f}, "
        f"and the last job {last:.0f}"
    )
    assert budget - CHANNELS - GRAIN <= min(*others, last) <= max(*others, last) <= budget
