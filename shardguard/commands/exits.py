"""The exit codes, which docs/compatibility.md lists. argparse gives 2 for bad arguments."""

import signal
import sys

OK = 0
FOUND = 1  # the command worked, and its answer is bad news
FAILED = 3
CANNOT_RUN = 126  # these two are for the command of `exec`, as in a shell
NOT_FOUND = 127
INTERRUPTED = 130


def exit_on(number: int, status: int) -> None:
    """Has that signal raise SystemExit, so that the command tidies up."""

    def leave(*_: object) -> None:
        sys.unraisablehook = lambda _: None  # an object that is left half made would print a traceback
        sys.exit(status)

    signal.signal(number, leave)
