"""The policy without Slurm."""

from shardguard import policy
from shardguard.inventory.device import Device
from shardguard.layers.files import Files
from shardguard.settings import Settings
from shardguard.slurm import allocation
from shardguard.slurm.job import Job, Step

GIB = 1 << 30
FILES = Files("/opt/sg/shardguard", "/opt/sg/libshardguard.so", "/run/sg/n1/jobs/7/ledger")


def job(detail, **fields):
    given = {"id": 7, "uid": 1000, "user": "ada", "account": "physics", "qos": "normal", "partition": "gpu"}
    return Job(**{**given, "name": "train", "detail": detail, **fields})


def decide(env=None, settings="", flag="", shards=1, total=4, memory=16 * GIB, tasks=1, **job_fields):
    """The outcome for a step on one GPU. Slurm's own variables are left out of its environment."""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_SHARDS_ON_NODE": str(shards)}
    env, parsed = {**(env or {}), **slurm}, Settings(settings.split())
    record, devices = (
        job(f"shard:{shards}({shards}/{total})", **job_fields),
        [Device(total, "a100", memory=memory)],
    )
    held = allocation.resolve(Step(7, "0", tasks), env, record, devices, parsed)
    outcome = policy.run(env, held, parsed, flag, FILES)
    outcome.env = {name: value for name, value in outcome.env.items() if name not in slurm}
    return outcome
