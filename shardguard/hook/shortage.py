"""Makes a framework's out-of-memory error give the cap, the need and the request that would do.

The line is a note on the exception (PEP 678), so a traceback shows it, and a program that catches the error
prints nothing. If no traceback has shown it by the process's exit, it is printed then, once.
"""

import atexit
import os
import re
import sys
from contextlib import suppress
from typing import Any, Callable

from ..sizes import UNITS, describe
from ..sizing.requests import remedy
from . import caps, driver
from .faults import tell

# From an error's text: the device, and the bytes that the process would have held there, or 0 where that
# is unknown. None for an error that is not the cap's doing.
Reader = Callable[[str], "tuple[int, int] | None"]

PREFIX = "shardguard: "
SIZE = r"([\d.]+) ?(B|bytes|KiB|MiB|GiB|TiB)\b"
ROUNDING = 6 << 20  # errors give sizes to a hundredth of a GiB
# Tracebacks read `__notes__` from Python 3.11 on. Before that, the line ends the error's text.
NOTES = "__notes__" if sys.version_info >= (3, 11) else "_shardguard_notes"

_latest: "dict[int, str]" = {}  # by process id, since a forked child inherits this
_shown = False


def size_after(words: str, text: str) -> int:
    """The bytes in the size that follows the pattern `words` in `text`, or 0."""
    found = re.search(f"(?:{words}){SIZE}", text)
    return int(float(found.group(1)) * UNITS.get(found.group(2)[0].lower(), 1)) if found else 0


def _by_cap(device: int, needed: int, keeps: bool, is_exact: bool) -> str:
    plan = caps.current_plan()
    if not plan:
        return ""
    limiting = plan.leaving_reserve() if keeps else plan
    gpu = caps.share_with_workers(limiting, device)
    cap = limiting.cap(gpu).size
    if not cap or 0 < needed <= (cap - ROUNDING if is_exact else cap // 2):
        return ""  # the program's own limit refused it, or the card is full
    least = max(needed + ROUNDING, cap + 1)
    driver.note_need(device, min(least + limiting.headroom, 2 * least) * gpu.procs)
    shards = f"{gpu.step} of {gpu.total} shards"
    if gpu.procs > 1:
        shards += f", divided among {gpu.procs} processes"
    need = f"it needed at least {describe(needed)};" if needed > cap else "for more,"
    request = remedy(least, gpu, plan, limiting.headroom)
    return f"this process's cap on GPU {device} is {describe(cap)} ({shards}); {need} {request}"


def _explain(text: str, read: Reader, keeps: bool) -> str:
    global _shown
    found = None if PREFIX in text else read(text)  # a worker's error, raised again with its traceback
    if not found:
        return ""
    has_told, refusal = driver.refusal()
    _shown = _shown or has_told
    # A refusal may be left from a request that the program got over, so a need past the cap comes first.
    line = _by_cap(*found, keeps, is_exact=True) if found[1] else ""
    line = line or refusal or _by_cap(*found, keeps, is_exact=not keeps)
    if line:
        _latest[os.getpid()] = line
    return line and PREFIX + line


def _read_notes(error: BaseException) -> Any:
    global _shown
    if NOTES not in vars(error):
        raise AttributeError(NOTES)
    _shown = True
    return vars(error)[NOTES]


_WATCHED_NOTES = property(
    _read_notes,
    lambda error, notes: vars(error).update({NOTES: notes}),
    lambda error: vars(error).pop(NOTES, None),
)


def explain_errors(kind: Any, read: Reader, keeps: bool = False) -> None:
    """Has each new error of this class explained. Its type and its `args` stay as they are.

    `keeps` is for an allocator that never gives memory back. Its cap leaves the reserve, and its gaps may
    bring it there from half of that need on.
    """
    plain_init, plain_text = kind.__init__, kind.__str__

    def init(error: BaseException, *args: Any, **kwargs: Any) -> None:
        plain_init(error, *args, **kwargs)
        with suppress(Exception):
            note = _explain(plain_text(error), read, keeps)
            if note:
                setattr(error, NOTES, [note])

    with suppress(Exception):  # a class that is written in C may be immutable
        if hasattr(plain_init, "__code__"):  # TensorFlow pickles its errors by the names of these parameters
            import inspect

            init.__signature__ = inspect.signature(plain_init)  # type: ignore[attr-defined]
        kind.__init__ = init
        setattr(kind, NOTES, _WATCHED_NOTES)
        if NOTES != "__notes__":
            kind.__str__ = lambda error: "\n".join([plain_text(error), *getattr(error, NOTES, ())])


def explain_uncaught(kind: "type[BaseException]", read: Reader) -> None:
    """At exit, for a built-in class, which cannot be changed. The line follows the last traceback."""
    error = getattr(sys, "last_value", None)
    if isinstance(error, kind):
        with suppress(Exception):
            _explain(str(error), read, keeps=True)
        _tell_if_unseen()


@atexit.register
def _tell_if_unseen() -> None:
    if os.getpid() in _latest and not _shown:
        tell("shortage", _latest[os.getpid()])
