"""Failures that users of other CUDA interposers have reported, and the test that rules each out here.

H is github.com/Project-HAMi/HAMi, and C is github.com/Project-HAMi/HAMi-core.
"""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]

# Where it was reported, what went wrong, the file of tests, and how the test's name begins.
TABLE = """
C#86     | endless wait on the shared lock      | guard/test_sharing       | a_process_stopped_at_any_moment
H#2500   | a kill leaves the lock taken         | guard/test_sharing       | the_whole_budget_is_back
C#248    | killed at the start, others wait     | guard/test_sharing       | a_process_stopped_or_killed
H#1662   | processes start one after another    | guard/test_sharing       | 64_processes_are_in_the_middle
H#696    | spins without the lock's folder      | guard/test_ledger_faults | without_a_ledger
H#55     | pre-forked workers die waiting       | guard/test_binary        | workers_of_a_python_server
H#2903   | RTLD_NEXT gives a library itself     | guard/test_loading       | rtld_next_starts_after
C#279    | a second RTLD_NEXT gives NULL        | guard/test_loading       | rtld_next_starts_after
C#215    | cudnnCreate is taken for CUDA's      | guard/test_loading       | another_librarys_function
C#326    | recursion in WSL's driver            | guard/test_loading       | a_driver_in_two_layers
C#52     | dlsym in the driver's constructor    | guard/test_loading       | a_driver_in_two_layers
C#174    | needs a private symbol of glibc      | guard/test_binary        | it_needs_nothing_but
H#2265   | fails with musl or another glibc     | guard_toolchains/test_builds | this_machines_build_holds
H#1346   | the library is not in the container  | guard/test_binary        | with_the_library_missing
C#57     | a function of the wrong ABI          | guard_toolchains/test_nvidia_driver | every_lookup_gives
H#1055   | a wrong status crashes NCCL          | guard_toolchains/test_nvidia_driver | every_lookup_gives
C#169    | cuMemCreate without a context        | guard/test_counting      | virtual_memory_needs_no_context
C#187    | host memory is charged               | guard/test_counting      | host_memory_is_not_charged
H#2641   | hangs when loaded through ctypes     | guard/test_sharing       | a_thread_that_waits_in_the_driver
C#217    | an unknown address is not freed      | guard/test_counting      | an_address_that_is_not_on_record
C#96     | the balance drifts                   | guard/test_pools         | 100_000_cycles
C#311    | a free goes to the current GPU       | guard/test_counting      | a_free_is_credited
H#320    | wrong GPU under CUDA_VISIBLE_DEVICES | guard/test_devices       | gpus_keep_their_own_budgets
C#181    | totals disagree, free underflows     | guard/test_counting      | free_memory_is_what_is_left
C#160    | signal handlers are replaced         | guard/test_loading       | signals_umask_files_and_threads
C#306    | a failure leaks its charge           | guard/test_counting      | whichever_driver_call_fails
apptainer#2537 | an error line per command      | containers/test_apptainer | an_unbound_library
"""
ROWS = [[cell.strip() for cell in line.split("|")] for line in TABLE.strip().splitlines()]


@pytest.mark.parametrize(("file", "test"), [row[2:] for row in ROWS], ids=[row[0] for row in ROWS])
def test_each_reported_failure_has_its_test(file, test):
    assert len(re.findall(f"^def test_{test}", (TESTS / f"{file}.py").read_text(), re.M)) == 1
