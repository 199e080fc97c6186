"""decide.py PACKAGES: uses the policy as a site's own tool would, and prints the results as JSON."""

import json
import sys


def main():
    from shardguard import messages, policy, record
    from shardguard.inventory.device import Device
    from shardguard.layers.apply import Files, apply
    from shardguard.plan import Plan
    from shardguard.settings import Settings
    from shardguard.slurm.allocation import resolve
    from shardguard.slurm.job import Job, Step

    settings = Settings(["layers=env,python,driver", "headroom=1G"])
    env = {"SLURM_JOB_ID": "7", "SLURM_SHARDS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0", "PYTHONPATH": "/x"}
    job = Job(7, 1000, "ada", "lab", "normal", "gpu", "train", "shard:a100:2(2/4)")
    devices = [Device(4, "a100", "/dev/nvidia0", uuid="GPU-1", memory=16 << 30)]
    files = Files("/package", "/guard.so", "/ledger")

    allocation = resolve(Step(7, "0", 2), env, job, devices, settings)
    outcome = policy.run(env, allocation, settings, "", files)
    plan = Plan.decode(outcome.env["SHARDGUARD_PLAN"])
    edits = record.Edits({})
    apply(edits, plan, settings, files)
    return {
        "allocation": allocation,
        "outcome": outcome,
        "opted_out": policy.run(outcome.env, allocation, settings, "off", files),
        "cap": plan.smallest_cap(),
        "edits": edits,
        "files": files,
        "devices": devices,
        "defaults": Settings(["layers=env,python"]),  # the default of layers may grow
        "log": messages.log_line(allocation, outcome.decision, settings, "ada"),
        "undone": policy.without_cap(outcome.env),
    }


def attributes(value):
    public = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
    return {name: each for name, each in public.items() if not callable(each)}


sys.path.insert(0, sys.argv[1])
print(json.dumps(main(), default=attributes))
