"""The exit codes, which docs/commands.md lists. argparse gives 2 for bad arguments."""

OK = 0
FOUND = 1  # the command worked, and its answer is bad news
FAILED = 3
INTERRUPTED = 130
