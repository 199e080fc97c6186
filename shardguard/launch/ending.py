"""A step's end, for which spank/receipt.c starts a policy process of its own: write the job's receipt."""

from __future__ import annotations

import posix

from .. import ledger, option, receipt
from ..allocation import Allocation
from ..errors import ShardguardError
from ..node import records
from ..settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from ..slurm.job import Step


def _read(path: str) -> bytes:
    fd = posix.open(path, posix.O_RDONLY | posix.O_NOFOLLOW | posix.O_NONBLOCK)
    try:
        return posix.read(fd, ledger.SIZE)
    finally:
        posix.close(fd)


def write_receipt(output: int, step: Step, facts: Mapping[str, str], words: list[str]) -> None:
    """`output` is the standard error of the step's first task."""
    try:
        settings = Settings(words)
        if settings.quiet or (option.parse(facts["option"]) or option.Request()).quiet:
            return
        held = Allocation(step, records.decode(facts["record"]), [])
        summaries = ledger.summaries(_read(facts["ledger"]))
        for line in receipt.lines(
            summaries, held, facts["node"], settings.headroom, facts["receipt"] == "whole"
        ):
            posix.write(output, f"shardguard: {line}\n".encode())
    except (OSError, ShardguardError):
        pass  # the job has closed its ledger to us, its output has gone, or the launch has told of the fault
