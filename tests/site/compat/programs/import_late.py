"""Prints its process id and waits for a line. Then asks JAX's stand-in for 99%, and prints what it gets."""

import os
import sys

if sys.argv[1:] == ["loaded"]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # this loads the whole hook now
print(os.getpid(), flush=True)
sys.stdin.readline()

from jaxlib import xla_client  # noqa: E402

print(xla_client.make_c_api_client("cuda", {"memory_fraction": 0.99})["memory_fraction"], flush=True)
