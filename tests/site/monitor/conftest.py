import pytest

from tests.commands.conftest import cluster, gpus, shared_cluster  # noqa: F401
from tests.site.monitor.actors import Watch


@pytest.fixture
def watch():
    """Starts `shardguard watch` as the cluster's admin, until the end of the test."""
    started = []

    def start(on, *arguments, **options):
        started.append(Watch(on, *arguments, **options))
        return started[-1]

    yield start
    assert [service.stop() for service in started] == [0] * len(started)
