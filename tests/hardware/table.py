"""Every check, most important first, with the part of the card that it takes."""

from fnmatch import fnmatch
from typing import NamedTuple

ALONE = 1000  # shards: no other check runs meanwhile


class Group(NamedTuple):
    title: str
    patterns: str  # of tests' ids, as `pytest --collect-only` prints them; the first group that matches
    shards: int = 1  # of about 4 GiB: the most that one check holds, its control included
    control: int = 0  # the shards of a control that opts out, and is run only if the check fails
    seconds: int = 120  # a check's time limit


TABLE = [
    Group("`shardguard check --job`", "test_through_slurm.py::test_check_job*"),
    Group("Without the library", "test_driver_layer.py::test_without_the_library*", 2),
    Group("The count is NVML's figure", "test_driver_layer.py::*"),
    Group("Real work runs", "test_work.py::test_work_that_fits*", control=3, seconds=150),
    Group("Indirect memory is held", "test_work.py::test_memory*", 2),
    Group("Programs that size themselves", "test_everyday.py::test_a_job_that_sizes*", control=ALONE),
    Group("Every shard taken", "test_full_card.py::*", ALONE),
    Group("Speed", "test_speed.py::*", ALONE),
    Group("The inventory and `status`", "test_through_slurm.py::test_the_inv* *::test_status*"),
    Group("Everyday jobs", "test_everyday.py::test_an_everyday*", control=4),
    Group("Training gives the same loss", "test_everyday.py::*"),
    Group("The frameworks' own caps", "test_frameworks.py::test_a_job_is_held* *jax_allocators*", 3),
    Group("The hook and the variables", "test_frameworks.py::*"),
    Group("`compute=share`", "test_compute.py::*", ALONE),
    Group("A greedy neighbour", "test_through_slurm.py::*", ALONE),
    Group("MIG, unified memory and AMD", "test_other_gpus.py::*", ALONE, seconds=300),
]


def group_of(test_id):
    name = test_id.removeprefix("tests/hardware/")
    return next(group for group in TABLE if any(fnmatch(name, part) for part in group.patterns.split()))
