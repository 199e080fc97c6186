"""The released path of `shardguard.allocation`. Nothing in the package imports it."""

from ..allocation import Allocation, HeldGpu, held_gpu, resolve
from .variables import SHARDS, SLURM_LIMIT

__all__ = ["SHARDS", "SLURM_LIMIT", "Allocation", "HeldGpu", "held_gpu", "resolve"]
