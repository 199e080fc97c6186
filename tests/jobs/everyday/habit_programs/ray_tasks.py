"""Runs the probe as a task of Ray, then as one whose runtime environment replaces the two variables."""

import os
import tempfile
from pathlib import Path

# Ray reads these as it is imported. With the first it uses loopback, and seeks no route to the internet.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ.update(RAY_AUTH_TOKEN=os.urandom(32).hex())  # or it would say when it made one
import ray

# Without this file Ray asks the clouds' metadata servers where it runs, even with its statistics off.
Path.home().joinpath("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")


@ray.remote(num_gpus=1)
def task():
    import probe

    return probe.probe()


with tempfile.TemporaryDirectory() as folder:  # the job's folder is too long for Ray's sockets
    small = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 << 20, "include_dashboard": False}
    ray.init("local", **small, logging_level="error", log_to_driver=False, _temp_dir=folder)
    own = {"env_vars": {"LD_PRELOAD": os.environ["OWN"], "PYTHONPATH": "/own"}}
    for options in ({}, {"runtime_env": own}):
        print(ray.get(task.options(**options).remote()), end="")
    ray.shutdown()
