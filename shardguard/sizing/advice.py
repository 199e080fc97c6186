"""The request that would do, from a job's peak. Pure arithmetic.

The launch path and the in-job hook import this, so it runs on Python 3.6 and imports only `plan`.
"""

from ..plan import MIB, Gpu, cap_size

MARGIN_PERCENT = 20  # added to a peak before a request is sized for it
CLOSE_PERCENT = 90  # of the cap
# JAX takes 75% of the card that it sees, vLLM 90% and TensorFlow nearly all, whatever they need.
FILLS_PERCENT = 70
# A process that obeys its cap still passes its part where its CUDA context is larger than the headroom.
CONTEXT_EXCESS = 256 * MIB

# The verdicts. They appear in JSON, where programs read them.
UNKNOWN = "unknown"  # there is no reading, or no size to compare it with
OVER = "over"  # the peak passed the budget
CLOSE = "close"  # the peak came close to the cap
SPARE = "spare"  # fewer shards would do
FITS = "fits"


class Advice:
    def __init__(self, verdict: str, shards: "int | None" = None, fills: bool = False) -> None:
        self.verdict = verdict
        self.shards = shards  # that would do, if that can be said; all of the GPU's mean a whole GPU
        self.fills = fills  # the job may have sized itself to its card or its cap, so there is no advice


def room(gpu: Gpu, shards: int, headroom: int) -> int:
    """The cap of each of `gpu.procs` processes on so many shards. A whole GPU has no headroom."""
    if shards >= gpu.total:
        return gpu.memory // gpu.procs
    return cap_size(shards * gpu.memory // gpu.total // gpu.procs, headroom) if gpu.memory else 0


def fewest_shards(size: int, gpu: Gpu, headroom: int) -> "int | None":
    """The fewest that give each process a cap of `size`, with no margin. None if the GPU is too small."""
    if not gpu.memory or size * gpu.procs > gpu.memory:
        return None
    part = max(min(size + headroom, 2 * size), 1)  # the inverse of `cap_size`
    return min(-(-part * gpu.procs * gpu.total // gpu.memory), gpu.total)


def advise(peak: int, gpu: Gpu, headroom: int, sized_itself: bool = False) -> Advice:
    """Judges the most that a job's processes held together on `gpu`, contexts included, against `gpu.job`.

    A peak of 0 is no reading. `sized_itself` is for a job that is known to take a part of whatever it gets.
    """
    if peak <= 0 or not gpu.memory:
        return Advice(UNKNOWN)
    caps = room(gpu, gpu.job, headroom) * gpu.procs
    over = gpu.job < gpu.total and peak > gpu.job_budget
    # A job that went well past its budget was not capped, and saw the whole card.
    seen = gpu.memory if over and peak > gpu.job_budget + CONTEXT_EXCESS * gpu.procs else caps
    fills = sized_itself or peak * 100 >= seen * FILLS_PERCENT
    # The contexts count against the caps, to be safe.
    need = -(-peak * (100 + MARGIN_PERCENT) // (100 * gpu.procs))
    shards = None if fills else fewest_shards(need, gpu, headroom)
    if over:
        return Advice(OVER, shards, fills)
    if peak * 100 >= caps * CLOSE_PERCENT:
        return Advice(CLOSE, None, fills)
    return Advice(SPARE if shards and shards < gpu.job else FITS, shards, fills)
