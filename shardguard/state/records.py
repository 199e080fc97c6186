"""Root's record of a job, `STATE_DIR/NODE/jobs/ID/record`. The job's first step on the node writes it.

It has the lines of EXAMPLE. In a value, %0A stands for a line feed and %25 for %. Readers skip unknown keys.
Launches read it, so it is not JSON.
"""

from __future__ import annotations

import posix

from ..slurm.job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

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
start=1798566048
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
NUMBERS = ("id", "uid", "restarts", "sluid")
FLAGS = ("resized", "uniform")
TEXTS = ("user", "account", "qos", "partition", "name", "detail")


def encode(job: Job) -> bytes:
    fields = {key: str(int(getattr(job, key))) for key in (*NUMBERS, *FLAGS, "nodes", "start")}
    fields["script"] = str(int(job.has_script))
    fields["component"] = str(-1 if job.component is None else job.component)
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
    # A SLUID has up to 20 digits.
    counts = {key: int(n) for key, n in fields.items() if 0 < len(n) <= 20 and not n.strip("0123456789")}
    try:
        known: dict[str, Any] = {key: counts[key] for key in NUMBERS}
        known.update({key: bool(counts[key]) for key in FLAGS})
        known.update({key: fields[key].replace("%0A", "\n").replace("%25", "%") for key in TEXTS})
    except KeyError:
        return None
    known["user"] = known["user"] or str(known["uid"])
    known.update({key: counts.get(key, 0) for key in ("nodes", "start")})
    return Job(**known, component=counts.get("component"), has_script=counts.get("script") == 1)


def read(path: str, dir_fd: int | None = None) -> Job | None:
    """Raises OSError."""
    fd = posix.open(path, posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK, dir_fd=dir_fd)
    with open(fd, "rb") as file:
        return decode(file.read(LONGEST).decode("utf-8", "surrogateescape"))
