"""vLLM's own start-up check, and then the memory that it grants: `vllm_start.py [UTILIZATION]`.

This is the classic KV cache. The engine itself needs kernels, and is not started.
"""

import sys

import torch
from take import meet
from vllm.config import CacheConfig
from vllm.utils.mem_utils import MemorySnapshot
from vllm.v1.worker.utils import request_memory

utilization = float(sys.argv[1]) if sys.argv[1:] else None
config = CacheConfig(gpu_memory_utilization=utilization, enable_extensible_kv_cache=False)
torch.cuda.set_device(0)
size = request_memory(MemorySnapshot(device="cuda:0"), config)
cache = torch.empty(size, dtype=torch.uint8, device="cuda")
meet(1)
print(f"done: {size >> 20} MiB")
