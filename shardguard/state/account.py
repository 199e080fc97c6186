"""A job's account: what one run of it has done on one node. Its line is in slurmd's log, and in the note.

    job=12 end=failed user=ada node=n1 start=1798566048 gpus=1 type=a100 shards=1 total=4 memory=16384M
    policy=enforced used=yes peak=2048M shared_peak=0M procs=1 sampled=no refused=yes stopped=yes
    need=5048M doubts=none v=1

The note, a job's SystemComment in Slurm's accounting, has one such line for each node and run.
It is in lower case, as sacctmgr leaves it. A line has no quotes or other marks, since slurmdbd puts it into
SQL as it is. Readers skip unknown keys.
"""

from __future__ import annotations

from ..plan import MIB, Gpu

NOTE = "shardguard: "
# Where two steps differ, the later value counts for the job.
ENDS = ("completed", "unknown", "failed", "killed")
USES = ("no", "unknown", "yes")
DOUBTS = {
    "unfinished": "a step or a GPU program was killed, crashed, or still ran at the end",
    "uncounted": "a program ran without the driver layer",
    "unread": "the agent's readings have a gap, or are too few",
    "lost": "a step's figures were lost",
    "partial_step": "a step had fewer shards than the job",
    "sized_itself": "a program took a part of whatever it was given",
    "crowded_out": "other jobs left it less than its budget",
}
SIZES = ("memory", "peak", "shared_peak", "need")
PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.,@+-")


class Account:
    """Sizes are in bytes, and 0 is unknown. With several GPUs, each figure is the largest on any of them."""

    job = 0
    end = "completed"  # `killed`: by a signal, or Slurm ended the job. `unknown`: the controller was silent
    user = ""
    node = ""
    start = 0  # of the run, or else of a step in it
    gpus = 0
    type = ""  # under which the controller lists the shards
    shards = 0
    total = 0  # the GPU's shards
    memory = 0
    policy = "unknown"  # "enforced", or a key of budget.REASONS
    used = "no"  # whether it took any GPU memory
    peak = 0  # of all its processes together
    shared_peak = 0  # of the largest process, while there were several
    procs = 0  # the most that divided a share, or that used the GPU at once
    sampled = False  # the peak is from the agent's readings, which can miss a brief one
    refused = False  # it ran into its cap
    stopped = False  # a refused process got no more memory, and a task failed
    need = 0  # the least budget that would have granted the last refused request
    doubts: frozenset[str] = frozenset()  # why the peak may be less than the job needs

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def changed(self, **fields: object) -> Account:
        return Account(**{**vars(self), **fields})

    def missing(self, doubt: str) -> Account:
        """With a part of the job unseen, in which it may have used its GPU."""
        return self.changed(doubts=self.doubts | {doubt}, used="yes" if self.used == "yes" else "unknown")

    @property
    def is_whole(self) -> bool:
        return self.end == "completed" and not self.doubts

    @property
    def may_hide_refusal(self) -> bool:
        """Only the driver layer counts refusals."""
        return bool(self.doubts & {"lost", "uncounted"}) or (self.policy == "enforced" and self.sampled)

    @property
    def is_over(self) -> bool:
        """Whether a reading showed more than its budget."""
        return self.sampled and self.shards < self.total and self.peak > self.gpu.job_budget

    @property
    def gpu(self) -> Gpu:
        """Its `total` is 1 and its `memory` 0 where the card is unknown, as for a job that never used it."""
        return Gpu("", "", self.memory, self.total or 1, self.shards, self.shards, self.procs or 1)

    def joined(self, later: Account) -> Account:
        """The account of both parts of one run."""
        both = {key: max(getattr(self, key), getattr(later, key)) for key in KEYS}
        both["end"] = max(self.end, later.end, key=ENDS.index)
        both["used"] = max(self.used, later.used, key=USES.index)
        both["policy"] = self.policy if later.policy == "unknown" else later.policy
        return Account(**{**both, "doubts": self.doubts | later.doubts})

    def encode(self) -> str:
        return " ".join(f"{key}={_text(key, getattr(self, key))}" for key in KEYS) + " v=1"


KEYS = [key for key, value in vars(Account).items() if key[0] != "_" and isinstance(value, (int, str))]
KEYS.append("doubts")


def _text(key: str, value: int | str | frozenset[str]) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{(value + (key != 'memory') * (MIB - 1)) // MIB}M" if key in SIZES else str(value)
    text = value if isinstance(value, str) else ",".join(sorted(value)) or "none"
    return text[:200] if PLAIN.issuperset(text) else "".join(c if c in PLAIN else "_" for c in text[:200])


def _value(key: str, text: str) -> object:
    default = getattr(Account, key)
    if not PLAIN.issuperset(text) or len(text) > 200:
        raise ValueError(key)
    if isinstance(default, bool):
        return bool(("no", "yes").index(text))
    if isinstance(default, int):
        digits = text.lower().removesuffix("m") if key in SIZES else text
        if not digits.isdigit() or len(digits) > 10:
            raise ValueError(key)
        return int(digits) * (MIB if key in SIZES else 1)
    return text if isinstance(default, str) else frozenset(text.split(",")) - {"none"}


def decode(line: str) -> Account | None:
    """None for anything but a whole line."""
    words = dict(word.partition("=")[::2] for word in line.split())
    try:
        found = Account(**{key: _value(key, words[key]) for key in KEYS})
    except (KeyError, ValueError):
        return None
    return found if words.get("v") == "1" and found.end in ENDS and found.used in USES else None


def in_note(note: str) -> list[Account]:
    """Empty for another program's text."""
    lines = note.removeprefix(NOTE).split("; ") if note.startswith(NOTE) else []
    return [found for found in map(decode, lines) if found]
