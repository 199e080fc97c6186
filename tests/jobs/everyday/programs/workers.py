"""Three workers, each of which takes that many MiB: `workers.py joblib 3000`."""

import sys

from take import take


def with_joblib(mib):
    from joblib import Parallel, delayed

    return Parallel(n_jobs=3)(delayed(take)("torch", mib, together=3) for _ in range(3))


def with_dask(mib):
    import dask
    from distributed import Client

    dask.config.set({"distributed.diagnostics.nvml": False})  # the simulated NVML has no utilization
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with Client(n_workers=3, threads_per_worker=1, memory_limit=0, **local) as client:
        workers = client.scheduler_info()["workers"]
        return client.gather(
            [client.submit(take, "torch", mib, 3, workers=name, pure=False) for name in workers]
        )


if __name__ == "__main__":
    print(*{"joblib": with_joblib, "dask": with_dask}[sys.argv[1]](int(sys.argv[2])), sep="\n")
