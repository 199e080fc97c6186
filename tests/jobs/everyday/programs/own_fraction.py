"""Sets a limit of its own, as users of a shared card do, and fills it: `own_fraction.py 0.25`."""

import contextlib
import sys

import torch
from take import meet

BLOCK = 32  # MiB

torch.cuda.set_per_process_memory_fraction(float(sys.argv[1]))
held = []
with contextlib.suppress(torch.OutOfMemoryError):
    while True:
        held.append(torch.empty(BLOCK << 20, dtype=torch.uint8, device="cuda"))
meet(1)
print(f"done: {len(held) * BLOCK} MiB")
