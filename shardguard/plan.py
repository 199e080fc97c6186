"""A step's shares of its GPUs, and the caps that follow from them.

The plan travels in `SHARDGUARD_PLAN` to the start-up hook and the driver layer:

    step=0 headroom=536870912 procs=auto gpu=0,GPU-8f6e…,17179869184,4,2,1,1

Each `gpu=` holds the fields of `Gpu`, in order. `view=1` and `quiet=1` are there only where they hold,
and `gres=shard:a100` where a job can get more of its GPU with that name and a larger count.
With `view=1` come `reserve=`, the most bytes that CUDA's total leaves out of the budget, and `scale=`,
which in millionths converts the variables' fractions of the real card to the visible one.
`by_size=1` and `larger=a100,85899345920,8` serve the advice in errors.
`rocm=1` says that the GPUs are AMD's, and `limited=0,2` has the positions of those that Slurm limits.
`slices=2048,4096` has the job's time slice on each GPU, in microseconds, or 0 for the driver's own.
Readers skip keys that they do not know.
The hook loads this module into jobs, so it runs on Python 3.6.
"""

from .fields import Fields
from .sizes import parse_count

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

VARIABLE = "SHARDGUARD_PLAN"
LEDGER = "SHARDGUARD_LEDGER"  # the path of the file in which the driver layer counts the job's memory
MIB = 1 << 20
RESERVE = 900 * MIB  # on an H200, a context with cuBLAS, cuDNN, cuSOLVER and cuFFT takes 822 MiB
WHOLE_SLICE, SHORTEST_SLICE = 8192, 512  # microseconds; guard/slices.c keeps each context between them


def decimal(numerator: int, denominator: int) -> str:
    """A positive ratio, rounded down to six significant digits: (7, 32) gives '0.21875'.

    It is never 0, and has neither an exponent nor a locale's comma.
    """
    places = 0
    while 0 < numerator * 10**places < denominator * 100000:
        places += 1
    whole, rest = divmod(numerator * 10**places // denominator, 10**places)
    return f"{whole}.{rest:0{places or 1}d}".rstrip("0").rstrip(".")


def cap_size(part: int, headroom: int) -> int:
    """A process's cap, from its part of the budget. The headroom takes at most half."""
    return max(part - headroom, part // 2, 1)


class Gpu(Fields):
    """What a step holds of one GPU."""

    id: str  # its entry in CUDA_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES at launch, or ""
    uuid: str  # or ""
    memory: int  # bytes, or 0 where unknown
    total: int  # the GPU's shards
    job: int  # the job's shards on it
    step: int  # the step's shards on it
    procs: int  # how many processes divide the step's share
    is_limited: bool = False  # whether Slurm limits the job on it, so that its total may be that limit

    @property
    def share(self) -> float:
        """The step's part of the GPU: 0.25 for one of four shards."""
        return self.step / self.total

    @property
    def job_budget(self) -> int:
        """In bytes, or 0 where the GPU's memory is unknown. So is `step_budget`."""
        return self.job * self.memory // self.total

    @property
    def step_budget(self) -> int:
        return self.step * self.memory // self.total

    @property
    def time_slice(self) -> int:
        """What the job's contexts divide under compute=share, in microseconds."""
        return max(WHOLE_SLICE * self.job // self.total, SHORTEST_SLICE)

    def encode(self) -> str:
        return f"{self.id},{self.uuid},{self.memory},{self.total},{self.job},{self.step},{self.procs}"

    @classmethod
    def decode(cls, text: str) -> "Gpu":
        id, uuid, *counts = text.split(",")
        memory, total, job, step, procs = map(parse_count, counts[:5])
        if not (0 < step <= total and 0 < job <= total and procs):
            raise ValueError(f"impossible shard counts in {text!r}")
        return cls(id, uuid, memory, total, job, step, procs)


def _spells(name: str, uuid: str) -> bool:
    """Whether `name` is "GPU-" or "MIG-" and the UUID, which CUDA allows to be cut short."""
    digits, whole = (text[4:].replace("-", "").lower() for text in (name, uuid))
    return name[:4] in ("GPU-", "MIG-") and bool(digits) and whole.startswith(digits)


class Cap:
    """One process's limit: a fraction of the real card, and bytes where the memory is known."""

    def __init__(self, numerator: int, denominator: int, size: "int | None") -> None:
        self.text = decimal(numerator, denominator)
        self.fraction = float(self.text)
        self.percent = decimal(100 * numerator, denominator) + "%"
        self.size = size
        self.mib = max(size // MIB, 1) if size else None  # 0 means "unlimited" to some frameworks
        self.ratio = numerator, denominator


class Plan(Fields):
    """The GPUs of one task, in the order of CUDA_VISIBLE_DEVICES at its launch."""

    step: str
    headroom: int
    procs_given: bool
    gpus: "Sequence[Gpu]"
    view: bool = False  # whether processes see each GPU as a card of the step's budget
    reserve: int = 0  # that card's, in bytes; at most half of it is kept back
    quiet: bool = False  # whether the user wants no notices
    gres: str = ""  # "shard" or "shard:TYPE"; empty where the job has several GPUs on the node
    by_size: int = 0  # the processes that --shard-mem was for; 0 where it was not used
    larger: "tuple[str, int, int] | None" = None  # the cluster's larger GPU: type, bytes, and shards or 0
    rocm: bool = False  # whether ROCm numbers the GPUs, and not CUDA
    slices: "Sequence[int]" = ()  # one for each GPU, or none

    @classmethod
    def of_shards(cls, memory: int, total: int, shards: int, headroom: int, procs: int = 1) -> "Plan":
        """The plan that a job would get for so many shards of one GPU."""
        return cls("", headroom, False, [Gpu("", "", memory, total, shards, shards, procs)])

    def part(self, gpu: Gpu) -> int:
        """One process's bytes of the step's budget, its CUDA context included."""
        return gpu.step_budget // gpu.procs

    def cap(self, gpu: Gpu) -> Cap:
        """The cap of one process on `gpu`."""
        if not gpu.memory:
            return Cap(gpu.step, gpu.total * gpu.procs, None)
        size = cap_size(self.part(gpu), self.headroom)
        return Cap(size, gpu.memory, size)

    def leaving_reserve(self) -> "Plan":
        """For the caps of a framework that never gives memory back to a library that loads later."""
        return self.changed(headroom=max(self.headroom, self.reserve))

    def visible_total(self, gpu: Gpu) -> int:
        """CUDA's total under `view`, as guard/view.c has it. 0 where the GPU's memory is unknown."""
        return gpu.step_budget - min(self.reserve, gpu.step_budget // 2)

    def visible_fraction(self) -> str:
        """The smallest cap as a fraction of the visible card, as guard/fractions.c writes it."""
        return f"{min(self.smallest_cap().fraction * self._scale() / 10**6, 1):.9f}"

    def _scale(self) -> int:
        gpu = min(self.gpus, key=lambda gpu: self.cap(gpu).fraction)
        real, visible = (gpu.memory, self.visible_total(gpu)) if gpu.step_budget else (gpu.total, gpu.step)
        return -(-real * 10**6 // visible)

    def weight(self, position: int) -> float:
        """The job's claim on a busy GPU's time, where the whole GPU has 1. 0: it has the driver's slices."""
        return round(self.slices[position] / WHOLE_SLICE, 4) if position < len(self.slices) else 0

    def smallest_cap(self) -> Cap:
        """The cap that is within every GPU's, for a variable that applies to them all."""
        caps = [self.cap(gpu) for gpu in self.gpus]
        least = min(caps, key=lambda cap: cap.fraction)
        return Cap(*least.ratio, min(cap.size or 0 for cap in caps) or None)

    def match(self, uuid: str, entry: str) -> Gpu:
        """The share that applies to a CUDA device, by the rules that guard/plan.c follows too.

        `uuid` is the driver's for the device, or "". `entry` is the device's in CUDA_VISIBLE_DEVICES.
        A device that matches nothing gets the smallest share, with the memory left unknown.
        """
        if len(self.gpus) == 1:
            return self.gpus[0]
        by_uuid = [gpu for gpu in self.gpus if _spells(gpu.uuid or gpu.id, uuid)]
        # Among MIG instances with their card's UUID, the entry decides. It never overrules a card's UUID.
        for gpu in by_uuid or [gpu for gpu in self.gpus if not (uuid and gpu.uuid.startswith("GPU-"))]:
            if entry and (entry == gpu.id or ("-" in entry and gpu.uuid.startswith(entry))):
                return gpu
        if by_uuid:
            return by_uuid[0]
        least = min(self.gpus, key=lambda gpu: (gpu.share, gpu.job / gpu.total))
        return least.changed(memory=0, is_limited=False)

    def encode(self) -> str:
        procs = "given" if self.procs_given else "auto"
        words = [f"step={self.step}", f"headroom={self.headroom}", f"procs={procs}"]
        optional = {
            "view": int(self.view),
            "reserve": self.reserve,
            "scale": self.reserve and self._scale(),
            "quiet": int(self.quiet),
            "gres": self.gres,
            "by_size": self.by_size,
            "larger": ",".join(map(str, self.larger or ())),
            "rocm": int(self.rocm),
            "limited": ",".join(str(position) for position, gpu in enumerate(self.gpus) if gpu.is_limited),
            "slices": ",".join(map(str, self.slices)),
        }
        words += [f"{key}={value}" for key, value in optional.items() if value]
        return " ".join(words + ["gpu=" + gpu.encode() for gpu in self.gpus])

    @classmethod
    def decode(cls, text: str) -> "Plan":
        """Raises ValueError for anything but a whole plan."""
        pairs = [word.partition("=")[::2] for word in text.split()]
        gpus = [Gpu.decode(value) for key, value in pairs if key == "gpu"]
        if not gpus:
            raise ValueError(f"{VARIABLE} names no GPU")
        values = dict(pairs)
        limited = values.get("limited", "").split(",")
        name, memory, total, *_ = (values.get("larger", "") + ",0,0").split(",")
        return cls(
            values.get("step", ""),
            parse_count(values.get("headroom", "0")),
            values.get("procs") == "given",
            [gpu.changed(is_limited=str(position) in limited) for position, gpu in enumerate(gpus)],
            view=values.get("view") == "1",
            reserve=parse_count(values.get("reserve", "0")),
            quiet=values.get("quiet") == "1",
            gres=values.get("gres", ""),
            by_size=parse_count(values.get("by_size", "0")),
            larger=(name, parse_count(memory), parse_count(total)) if name else None,
            rocm=values.get("rocm") == "1",
            slices=[parse_count(length) for length in values.get("slices", "").split(",") if length],
        )
