"""The user's code in the recipes: train.py [--workers N].

Each worker takes 5000 MiB through CUDA's driver API, and keeps it until all have tried. It reports what it
was given in run-JOB-RESTARTS/PID.json. As in data-parallel training, all fail if one was refused.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path

OUT_OF_MEMORY = 2


def train(workers=2, mib=5000):
    cuda = ctypes.CDLL("libcuda.so.1")
    context, address = ctypes.c_void_p(), ctypes.c_uint64()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    cuda.cuCtxSetCurrent(context)
    status = cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(mib << 20))
    assert status in (0, OUT_OF_MEMORY)

    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    card, memory = ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
    assert not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card)))
    assert not nvml.nvmlDeviceGetMemoryInfo(card, memory)
    report = {
        "budget": memory[0] >> 20,
        "cap": int(os.environ["SHARDGUARD_LIMIT_MB"]),
        "refused": bool(status),
    }

    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]
    run = Path(__file__).with_name(f"run-{job}-{os.environ.get('SLURM_RESTART_COUNT', 0)}")
    run.mkdir(exist_ok=True)
    draft = run / str(os.getpid())
    draft.write_text(json.dumps(report))
    draft.rename(draft.with_suffix(".json"))
    deadline = time.monotonic() + 120
    while len(reports := list(run.glob("*.json"))) < workers:
        assert time.monotonic() < deadline, "the workers do not run side by side"
        time.sleep(0.05)
    if any(json.loads(path.read_text())["refused"] for path in reports):
        raise RuntimeError("CUDA out of memory")


if __name__ == "__main__":
    if sys.argv[1:]:
        children = [subprocess.Popen([sys.executable, __file__]) for _ in range(int(sys.argv[2]))]
        sys.exit(max([child.wait() for child in children]))
    train()
