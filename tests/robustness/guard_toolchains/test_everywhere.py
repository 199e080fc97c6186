"""All of the driver layer's behaviour again: under the sanitizers, on aarch64, and with other C libraries."""

# ruff: noqa: F403
import pytest

from tests.guard.test_carrying import *
from tests.guard.test_contexts import *
from tests.guard.test_counting import *
from tests.guard.test_devices import *
from tests.guard.test_kernel import *
from tests.guard.test_ledger_faults import *
from tests.guard.test_loading import *
from tests.guard.test_managed import *
from tests.guard.test_pools import *
from tests.guard.test_real_sizes import *
from tests.guard.test_sharing import *
from tests.guard.test_slices import (  # noqa: F401
    sliced,
    test_the_contexts_of_one_process_divide_each_gpus_slice_at_once,
    test_threads_that_make_contexts_together_leave_each_its_part,
)
from tests.guard.test_view import *
from tests.robustness.guard_toolchains import toolchains


@pytest.fixture(scope="module", params=toolchains.NAMES)
def toolchain(request):
    return toolchains.named(request.param)
