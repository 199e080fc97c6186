import pytest

from tests.site.monitor.conftest import watch  # noqa: F401 (a fixture)
from tests.site.vendors import kernel as kernels


@pytest.fixture
def kernel(installation):
    with kernels.simulated() as simulated:
        yield simulated


@pytest.fixture(scope="module")
def module_kernel(installation):
    with kernels.simulated() as simulated:
        yield simulated
