"""The notice for jobs with several GPUs, which Slurm gives only from 23.11."""

import pytest

from shardguard import policy
from shardguard.inventory.device import Device
from shardguard.settings import Settings
from shardguard.slurm import allocation
from shardguard.slurm.job import Step
from tests.unit.helpers import FILES, GIB, job

A100, T4, UNSIZED = Device(4, "a100", memory=16 * GIB), Device(4, "t4", memory=8 * GIB), Device(4, "t4")
AMD = Device(4, "mi100", memory=16 * GIB, vendor="amd")
ONE_SHARD = "(1 of 4 shards of a 16 GiB a100)"


@pytest.mark.parametrize(
    ("devices", "held", "step_gpus", "notice"),
    [
        ([A100, A100], (1, 1), "0,1", f"this job has 4 GiB on each of 2 GPUs {ONE_SHARD}"),
        ([A100, A100], (3, 1), "0,1", "this job has at least 4 GiB on each of 2 GPUs"),
        ([A100, T4], (1, 2), "0,1", "this job has 4 GiB on each of 2 GPUs"),
        ([A100, UNSIZED], (1, 2), "0,1", "this job has at least 25% on each of 2 GPUs"),
        ([A100, A100], (3, 1), "1", f"this job has 4 GiB on GPU 1 {ONE_SHARD}"),
        ([A100, AMD], (1, 1), "0,1", "this job has 4 GiB on each of 2 GPUs, 3.5 GiB per process"),
    ],
)
def test_it_is_true_of_every_gpu_of_the_task(devices, held, step_gpus, notice):
    indices = list(map(int, step_gpus.split(",")))
    env = {
        "SLURM_JOB_ID": "7",
        "SLURM_SHARDS_ON_NODE": str(sum(held[index] for index in indices)),
        "SLURM_STEP_GPUS": step_gpus,
    }
    record, settings = job(f"shard:{sum(held)}({held[0]}/4,{held[1]}/4)"), Settings()
    resolved = allocation.resolve(Step(7, "0", 1), env, record, devices, settings)
    assert policy.run(env, resolved, settings, "", FILES).lines == [notice]
