"""A wrapper that executes itself again until the two variables are exactly what it wants."""

import os
import sys

import probe

WANTED = {"LD_PRELOAD": os.environ["OWN"], "PYTHONPATH": "/own"}
starts = int(sys.argv[1]) if sys.argv[1:] else 1
if any(os.environ.get(name) != value for name, value in WANTED.items()):
    if starts == 5:
        sys.exit("the variables never suit")
    os.execve(sys.executable, [sys.executable, __file__, str(starts + 1)], {**os.environ, **WANTED})
print(f"suited at start {starts}\n{probe.probe()}", end="")
