"""Takes a fraction of the card at once, as programs with a pool of their own do: `pool.py nvml 0.8`."""

import os
import sys

import torch
from take import meet


def nvml_total():
    import pynvml

    pynvml.nvmlInit()
    card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0]
    if card.isdigit():
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(int(card))).total
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card)).total


SIZES = {
    "nvml": nvml_total,
    "total": lambda: torch.cuda.get_device_properties(0).total_memory,
    "free": lambda: torch.cuda.mem_get_info()[0],
}
size = int(SIZES[sys.argv[1]]() * float(sys.argv[2]))
pool = torch.empty(size, dtype=torch.uint8, device="cuda")
meet(1)
print(f"done: {size >> 20} MiB")
