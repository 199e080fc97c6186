"""Root's record of a job, `STATE_DIR/NODE/jobs/ID/record`. The job's first step on the node writes it.

It has the lines of EXAMPLE. In a value, %0A stands for a line feed and %25 for %. Readers skip unknown keys.
Launches read it, so it is not JSON.
"""

from __future__ import annotations

from ..sizes import is_count
from ..slurm.job import Job

HEADER = "shardguard-job 1\n"
LONGEST = 32768  # bytes
LONGEST_NAME = 1024  # characters
EXAMPLE = f"""{HEADER}id=7
uid=1000
restarts=0
sluid=0
resized=0
uniform=1
nodes=1
script=1
component=-1
user=ada
account=physics
qos=normal
partition=gpu
name=100%25 of the data
detail=shard:a100:1(1/4,0/4)
end
"""
NUMBERS = ("id", "uid", "restarts", "sluid", "resized", "uniform")
TEXTS = ("user", "account", "qos", "partition", "name", "detail")


def encode(job: Job) -> bytes:
    fields = {key: str(int(getattr(job, key))) for key in (*NUMBERS, "nodes")}
    fields.update(
        script=str(int(job.has_script)), component=str(-1 if job.component is None else job.component)
    )
    for key in TEXTS:
        text = job.detail if key == "detail" else getattr(job, key)[:LONGEST_NAME]
        fields[key] = text.replace("%", "%25").replace("\n", "%0A")
    lines = "".join(f"{key}={value}\n" for key, value in fields.items())
    return f"{HEADER}{lines}end\n".encode("utf-8", "surrogateescape")


def decode(text: str) -> Job | None:
    """None for anything but a whole record."""
    if len(text) > LONGEST or not text.startswith(HEADER) or not text.endswith("\nend\n") or "\0" in text:
        return None
    fields = dict(line.partition("=")[::2] for line in text.split("\n"))
    numbers = [fields.get(key, "") for key in NUMBERS]
    if not all(0 < len(number) <= 20 and not number.strip("0123456789") for number in numbers):
        return None
    if not all(key in fields for key in TEXTS):
        return None
    id, uid, restarts, sluid, resized, uniform = map(int, numbers)
    user, account, qos, partition, name, detail = (
        fields[key].replace("%0A", "\n").replace("%25", "%") for key in TEXTS
    )
    nodes, component = fields.get("nodes", ""), fields.get("component", "")
    return Job(
        id,
        uid,
        user or str(uid),
        account,
        qos,
        partition,
        name,
        detail,
        restarts=restarts,
        sluid=sluid,
        resized=bool(resized),
        uniform=bool(uniform),
        nodes=int(nodes) if is_count(nodes) else 0,
        component=int(component) if is_count(component) else None,
        has_script=fields.get("script") == "1",
    )
