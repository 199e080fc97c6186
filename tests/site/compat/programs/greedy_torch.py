"""greedy_torch.py NAME [import-first]: makes NAME.ready, waits for NAME.go, and takes up to 5120 MiB."""

import contextlib
import sys
import time
from pathlib import Path

BLOCK, MOST = 256, 5120  # MiB

name = sys.argv[1]
if sys.argv[2:]:
    import torch
Path(f"{name}.ready").touch()
while not Path(f"{name}.go").exists():
    time.sleep(0.1)

import torch  # noqa: E402

held = []
with contextlib.suppress(torch.OutOfMemoryError):
    while len(held) * BLOCK < MOST:
        held.append(torch.empty(BLOCK << 20, dtype=torch.uint8, device="cuda"))
fraction, total = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()[1]
limit = int(fraction * total) >> 20 if fraction < 1 else None
print(f"{name}: held {len(held) * BLOCK} MiB, limit {limit}")
