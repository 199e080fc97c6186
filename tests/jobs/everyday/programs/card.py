"""Prints the card's size in MiB, as each way of asking gives it."""

import pynvml
import torch

pynvml.nvmlInit()
uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
totals = {
    "NVML": pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).total,
    "totalGlobalMem": torch.cuda.get_device_properties(0).total_memory,
    "cudaMemGetInfo": torch.cuda.mem_get_info()[1],
}
for name, total in totals.items():
    print(f"total: {total >> 20} MiB by {name}")
print("done: asked")
