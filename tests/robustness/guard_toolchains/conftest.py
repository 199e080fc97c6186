import platform

import pytest

from tests.guard.conftest import gpus, job, other_gpus  # noqa: F401
from tests.guard.toolchain import NATIVE
from tests.robustness.guard_toolchains import toolchains


@pytest.fixture
def toolchain(request):
    return toolchains.named(request.param) if hasattr(request, "param") else NATIVE


@pytest.fixture(autouse=True)
def _on_x86():
    if platform.machine() != "x86_64":
        pytest.skip("the cross-compilers and NVIDIA's packages named here are those for x86-64")
