"""Slurm's GRES strings."""

from __future__ import annotations

from ..errors import ShareError
from ..fields import Fields
from ..inventory.device import Device
from ..sizes import is_count
from ..text import quote
from . import hostlist

MOST_GPUS = 1024


class Shards(Fields):
    """A job's shards on one GPU."""

    held: int
    total: int  # 0 before Slurm 23.11.2, which does not say
    type: str


def _entries(text: str, name: str) -> list[tuple[str, str, str]]:
    """The type, count and bracket of each entry of a name: 'shard:t4:2(S:0,1)' is ('t4', '2', 'S:0,1')."""
    entries = []
    for piece in text.replace("(null)", "").split(")"):
        before, _, bracket = piece.partition("(")
        *plain, last = before.split(",")
        for head, own in [*((head, "") for head in plain), (last, bracket)]:
            kind, *fields = head.split(":")
            if kind == name and (name != "gpu" or len(fields) <= 2):  # some sites add gpu:TYPE:TYPE:N
                entries.append((fields[0] if len(fields) > 1 else "", "".join(fields[-1:]), own))
    return entries


def parse_count(text: str) -> int:
    """'96K' is 98304."""
    power = "KMG".find(text[-1:] or "?") + 1
    digits = text[:-1] if power else text
    if not is_count(digits):
        raise ValueError(text)
    return int(digits) << 10 * power


def job_shards(detail: str) -> dict[int, Shards]:
    """A job's shards on one node, by Slurm's GPU index. Empty for a job without any.

    shard:a100:3(IDX:0),shard:t4:0(IDX:)             until 23.11.1
    shard:a100:3(3/8,0/2),shard:t4:1(0/8,1/2)        later: held/total for each GPU of the node
    """
    found: dict[int, Shards] = {}
    try:
        for gpu_type, count, bracket in _entries(detail, "shard"):
            if bracket.startswith("IDX:"):
                indices = hostlist.numbers(bracket[4:]) if bracket[4:] else []
                counts = [(int(index), parse_count(count), 0) for index in indices]
            else:
                pairs = [pair.partition("/") for pair in bracket.split(",")]
                counts = [(index, parse_count(k), parse_count(n)) for index, (k, _, n) in enumerate(pairs)]
            for index, held, total in counts:
                if held:
                    found.setdefault(index, Shards(0, total, gpu_type)).held += held
    except ValueError:
        raise ShareError(f"cannot read the job's shards from {quote(detail)}") from None
    return found


def with_shards(request: str, count: int, gpu_type: str = "") -> str:
    """A job's `tres_per_node`, with that many shards: 'gres:shard:t4:1,gres:nic', or later 'gres/shard:1'."""
    entries = request.split(",")
    for position, entry in enumerate(entries):
        name, *fields = entry[len("gres:") :].replace("=", ":").split(":")
        if name == "shard":
            types = [gpu_type] if gpu_type else [one for one in fields if not is_count(one.rstrip("kK"))]
            entries[position] = ":".join([entry[: len("gres:shard")], *types, str(count)])
            return ",".join(entries)
    raise ShareError("only shards per node can, as --gres asks for them, not shards per task")


def node_devices(gres: str) -> list[Device]:
    """The type and the shard count of each GPU of a node, judged from the node's totals.

    gpu:a100:2(S:0-1),gpu:t4:1,shard:a100:16,shard:t4:2      gives a100 8, a100 8, t4 2

    Slurm spreads a total evenly and gives the last GPUs the remainder. Where gres.conf gives GPUs of one
    type different counts, or some none, this string does not show it, and the answer is wrong.
    """
    try:
        cards = [(gpu_type, parse_count(count)) for gpu_type, count, _ in _entries(gres, "gpu")]
        totals = {gpu_type: parse_count(count) for gpu_type, count, _ in _entries(gres, "shard")}
        if sum(count for _, count in cards) > MOST_GPUS:
            raise ValueError(gres)
    except ValueError:
        raise ShareError(f"cannot read the node's shards from {quote(gres)}") from None
    gpus = [Device(0, gpu_type) for gpu_type, count in cards for _ in range(count)]
    for shard_type, total in totals.items():
        own = [gpu for gpu in gpus if shard_type and gpu.type == shard_type]
        own = own or [gpu for gpu in gpus if not gpu.type or gpu.type not in totals]
        for position, gpu in enumerate(own):
            gpu.shards += (total + position) // len(own)
    return gpus


def listed_devices(used: str) -> list[Device]:
    """With the true counts, from a node's GresUsed: 'shard:a100:1(1/8,0/2)'. Empty before Slurm 23.11."""
    pairs = [(name, pair) for name, _, bracket in _entries(used, "shard") for pair in bracket.split(",")]
    return [Device(int(total), name) for name, pair in pairs if is_count(total := pair.partition("/")[2])]


def shards_per_task(binding: str) -> int:
    """The N of 'gres/shard:per_task:N' among a step's bindings, which '+' joins; otherwise 0."""
    for entry in binding.split("+"):
        name, _, rule = entry.partition(":")
        for word in rule.split(",") if name in ("gres/shard", "shard") else ():
            if word.startswith("per_task:") and is_count(word[9:]):
                return int(word[9:])
    return 0
