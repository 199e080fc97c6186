"""Jobs and their steps, from `sacct`.

With `|` for the delimiter, and the TRES that do not matter left out:

    6+0|6|ada|1000|physics|normal|gpu|COMPLETED|1048|1052|4|1||n1|gres/shard=2|||train|1040|NOTE|
    6+0.0|6.0|||physics|||COMPLETED|1048|1052|4|1|2|n1|gres/shard=2|gres/gpumem=7|gres/gpumem=9|sh|1048||

sacct escapes nothing, and a job's name may hold any character. So the real delimiter is random, and fields
are counted instead of lines.
"""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import SlurmError
from ..sizes import is_count
from ..state.account import Account, in_note
from ..text import SHOWN, quote
from . import command

FORMAT = (
    "JobID,JobIDRaw,User,UID,Account,QOS,Partition,State,Start,End,"
    "ElapsedRaw,NNodes,NTasks,NodeList,AllocTRES,TRESUsageInMax,TRESUsageInTot,JobName,Submit,SystemComment"
)
FIELDS = FORMAT.split(",")
FLAGS = f"--allusers --duplicates --local --noheader --parsable --noconvert --format={FORMAT}".split()
VARIABLES = {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC"}
LONGEST_FIELD = 1 << 20  # characters
MOST_STEPS = 200_000  # of one job; Slurm's default MaxStepCount is 40,000
LATEST = 1 << 36  # seconds; a later time is no time
LARGEST = 1 << 50  # bytes; NVML's "not available" arrives as a number near 2**64
RAW_ID = re.compile(r"([0-9]{1,10})(?:\.(.{1,80}))?")
HELD = re.compile(r"(?:^|,)gres/(gpu|shard)(?::([^=,]{1,80}))?=([0-9]{1,9})(?=,|$)")


class Held(NamedTuple):
    """Over all of the job's or the step's nodes."""

    shards: int
    gpus: int
    type: str  # "" unless AccountingStorageTRES names the type, and there is only one


class StepRow(NamedTuple):
    name: str
    state: str
    start: int
    end: int  # 0 while it runs
    node_list: str
    node_count: int
    tasks: int
    shards: int
    # Slurm samples each task's GPU memory, over all of the node's GPUs. None where it has no sample.
    largest: int | None  # of the tasks' peaks
    total: int | None  # of the tasks' peaks
    utilization: int  # percent: the sum of each task's highest sample, since Slurm keeps no mean over time


class JobRow(NamedTuple):
    """One run of a job. A requeued job has several."""

    id: str  # "123", "123_4" or "123+1"
    number: int
    user: str
    uid: int
    account: str
    qos: str
    partition: str
    name: str
    state: str
    start: int
    end: int  # 0 if it has not ended
    node_list: str
    node_count: int
    seconds: int
    held: Held
    steps: list[StepRow]  # at most MOST_STEPS + 1
    submit: int = 0  # a requeue or a resize renews it
    note: str = ""  # its SystemComment, which may be another program's
    accounts: Sequence[Account] = ()  # the note's, which may be of other runs
    earlier: tuple[JobRow, ...] = ()  # the job's runs before this one, where they have been looked for

    @property
    def had_gpus(self) -> bool:
        return bool(self.start and (self.held.shards or self.held.gpus))


def _count(text: str) -> int:
    """sacct has words, such as 'Unknown' and 'None', for what it lacks."""
    return int(text) if is_count(text) and int(text) < LATEST else 0


@functools.lru_cache(maxsize=64)
def _held(tres: str) -> Held:
    """'cpu=1,gres/shard:a100=3,gres/shard=3' is 3 shards of an a100."""
    entries = HELD.findall(tres)

    def total(name: str) -> int:
        counts = [(gpu_type, int(count)) for kind, gpu_type, count in entries if kind == name]
        return max(dict(counts).get("", 0), sum(count for gpu_type, count in counts if gpu_type))

    types = {gpu_type for _, gpu_type, _ in entries if gpu_type}
    return Held(total("shard"), total("gpu"), types.pop() if len(types) == 1 else "")


def _used(tres: str, name: str) -> int | None:
    """From 'cpu=00:00:04,gres/gpumem=7,gres/gpuutil=0'."""
    figure = tres.partition(f"gres/{name}=")[2].partition(",")[0]
    return int(figure) if is_count(figure) and int(figure) < LARGEST else None


def _rows(chunks: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    fields, width = [""], len(FIELDS)
    for chunk in chunks:
        fields += (fields.pop() + chunk).split(delimiter)
        if max(map(len, fields)) > LONGEST_FIELD:
            raise SlurmError(f"sacct printed a field of more than {LONGEST_FIELD} characters")
        whole = (len(fields) - 1) // width * width
        for first in range(0, whole, width):
            yield fields[first : first + width]
        del fields[:whole]
    if len(fields) > 1 or fields[0].strip():
        raise SlurmError(f"sacct's output ends inside a row, at {quote(fields[0].strip())}")


def parse(chunks: Iterable[str], delimiter: str) -> Iterator[JobRow]:
    """sacct prints each job's steps straight after the job."""
    job = None
    for row in _rows(chunks, delimiter):
        id, raw, user, uid, account, qos, partition, state, start, end = row[:10]
        seconds, nodes, tasks, node_list, tres, largest, total, name, submit, note = row[10:]
        if not (found := RAW_ID.fullmatch(raw)):
            raise SlurmError(f"cannot read the job id {quote(raw)} in sacct's output")
        number, state = int(found[1]), state.partition(" ")[0][:SHOWN]  # "CANCELLED by 1000"
        ran = (state, _count(start), _count(end), node_list, max(_count(nodes), 1))
        if not found[2]:
            if job:
                yield job
            who = (id.strip()[:SHOWN], number, user[:SHOWN], _count(uid), account[:SHOWN], qos[:SHOWN])
            names = (*who, partition[:SHOWN], name[:SHOWN])
            job = JobRow(*names, *ran, _count(seconds), _held(tres), [], _count(submit), note, in_note(note))
        elif job and job.number == number and len(job.steps) <= MOST_STEPS:
            use = (_used(largest, "gpumem"), _used(total, "gpumem"), _used(total, "gpuutil") or 0)
            job.steps.append(StepRow(found[2], *ran, max(_count(tasks), 1), _held(tres).shards, *use))
    if job:
        yield job


def jobs(timeout: float, *selection: str) -> Iterator[JobRow]:
    """Those that Slurm shows to this user. Times in `selection` are in UTC."""
    delimiter = f"|{os.urandom(4).hex()}|"
    flags = (*FLAGS, f"--delimiter={delimiter}", *selection)
    # A busy day's rows would take more memory than all the rest of a report.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="") as output:
        command.run(timeout, "sacct", *flags, env={**os.environ, **VARIABLES}, to=output)
        output.seek(0)
        yield from parse(iter(lambda: output.read(1 << 16), ""), delimiter)
