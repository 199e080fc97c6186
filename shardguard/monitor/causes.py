"""Why the layers have missed a process, from what the kernel shows of it."""

from __future__ import annotations

import os

from ..gpus.helper import Helper, NoAnswer
from ..slurm import processes
from .daemons import LEDGER, PROC_TIMEOUT
from .usage import ENFORCED, Use

AT_BASE, AT_SECURE = 7, 23  # in /proc/PID/auxv: the loader's address, and whether it ignores LD_PRELOAD
UNKNOWN = "unknown"
# The keys appear in the log. Each text ends the line about a process.
CAUSES = {
    "counted": "; shardguard counts it",
    "opted_out": "",
    "not_enforced": "",
    "login": "; only `shardguard exec` or the site's profile caps a login",
    "no_driver_layer": "; without the driver layer, only a framework's own allocator is capped",
    "no_plan": "; it has shardguard's library, which does not count it, as when the job's variables are lost",
    "setuid": "; it is setuid or has capabilities, so it ignores shardguard's library",
    "static": "; it is statically linked, so it cannot load shardguard's library",
    "container": "; it runs in a container that lacks shardguard's library",
    "no_library": "; it was started without shardguard's library, as by `sg` or a static launcher",
    UNKNOWN: "",
}

_helper = Helper("/proc", PROC_TIMEOUT)


def is_login(pid: int) -> bool:
    return b"/step_extern" in processes.read(pid, "cgroup")  # where pam_slurm_adopt puts one


def _cause(pid: int, use: Use) -> str:
    maps = processes.read(pid, "maps", -1)
    words = memoryview(processes.read(pid, "auxv")).cast("Q")
    auxv = dict(zip(words[::2], words[1::2]))
    try:
        is_contained = not os.path.samefile(f"/proc/{pid}/root", "/")
    except OSError:  # it has ended
        return UNKNOWN
    applies = {
        "counted": LEDGER.search(maps),
        "opted_out": use.policy == "opted_out",
        "login": is_login(pid),
        "not_enforced": use.policy != ENFORCED,
        "no_driver_layer": not use.has_driver_layer,
        "no_plan": b"/libshardguard.so" in maps,
        "setuid": auxv.get(AT_SECURE),
        "static": auxv.get(AT_BASE) == 0,
        "container": is_contained,
    }
    return next(filter(applies.get, applies), "no_library")


def of(uses: dict[int, Use]) -> dict[int, str]:
    """A key of CAUSES for each process."""
    try:
        return _helper.call(lambda: {pid: _cause(pid, use) for pid, use in uses.items()})
    except (NoAnswer, OSError):
        return dict.fromkeys(uses, UNKNOWN)
