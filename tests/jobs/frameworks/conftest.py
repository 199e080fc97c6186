import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardguard.sandbox.cluster import public_folder
from tests.jobs.frameworks.jobs import Jobs


@pytest.fixture(scope="module")
def start_jobs(start_module_cluster):
    folder = public_folder("shardguard-gpus-")
    yield lambda settings="", **options: Jobs(start_module_cluster, folder, settings, **options)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def jobs(start_jobs):
    """A cluster on which each framework's own limit is all that holds it."""
    return start_jobs("layers=env,python")


@pytest.fixture(scope="module")
def _started():
    pool = ThreadPoolExecutor(4)
    yield pool, {}
    pool.shutdown(cancel_futures=True)


@pytest.fixture
def ahead(request, _started):
    """`ahead(work)` gives `work(**parameters)`, and starts it for the test's other selected rows too.

    JAX and TensorFlow wait ten seconds before they give up on an allocation. This way the waits overlap.
    """
    pool, futures = _started

    def result(work):
        if request.node not in futures:
            for item in request.session.items:
                if getattr(item, "function", None) is request.function:
                    futures[item] = pool.submit(work, **item.callspec.params)
        return futures[request.node].result()

    return result
