"""The exit codes, which docs/compatibility.md lists. argparse gives 2 for bad arguments."""

OK = 0
FOUND = 1  # the command worked, and its answer is bad news
FAILED = 3
CANNOT_RUN = 126  # these two are for the command of `exec`, as in a shell
NOT_FOUND = 127
INTERRUPTED = 130
