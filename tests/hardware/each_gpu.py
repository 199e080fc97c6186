"""Checks of every GPU of a one-node cluster with 4 shards each.

tests/site/vendors runs them on simulated GPUs.
"""

import contextlib
import json
import subprocess

from shardguard.plan import RESERVE, Plan
from tests.helpers.clusters import PYTHON

MIB = 1 << 20

# Each prints the job's id and the MiB that it sees, takes blocks until it is refused or has the MiB in
# argv[1], prints what it has, and keeps that until its input ends.
CUDA_TAKER = """
import ctypes, os, sys
cuda, context, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == cuda.cuDeviceTotalMem_v2(ctypes.byref(size), 0) == 0
held, address = 0, ctypes.c_uint64()
while held < int(sys.argv[1]) and cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(64 << 20)) == 0:
    held += 64
print(os.environ["SLURM_JOB_ID"], size.value >> 20, held, flush=True)
sys.stdin.read()
"""
TORCH_TAKER = """
import contextlib, os, sys, torch
held = []
with contextlib.suppress(torch.OutOfMemoryError):
    while 64 * len(held) < int(sys.argv[1]):
        held.append(torch.ones(64 << 20, dtype=torch.uint8, device="cuda"))
print(os.environ["SLURM_JOB_ID"], torch.cuda.mem_get_info()[1] >> 20, 64 * len(held), flush=True)
sys.stdin.read()
"""


def each_gpu(cluster):
    """The plan's entry for two shards of each GPU in turn. Other jobs fill the GPUs before it."""
    for _ in cluster.devices():
        yield Plan.decode(cluster.srun("--gres=shard:2").env["SHARDGUARD_PLAN"]).gpus[0]
        cluster.hold("--gres=shard:4")


@contextlib.contextmanager
def greedy_job(cluster, budget, python=PYTHON, program=CUDA_TAKER):
    """Gives the MiB that it sees, that it got, and that `status` shows. It tries for 1.5 budgets."""
    command = ["srun", "-u", "--gres=shard:2", python, "-c", program, str(budget * 3 // 2)]
    srun = cluster.popen(*command, stdin=subprocess.PIPE)
    try:
        line = srun.stdout.readline()
        assert line, srun.stderr.read()
        job, seen, taken = map(int, line.split())
        status = json.loads(cluster.run(cluster.installation.command, "status", "--json", user="root").stdout)
        [use] = [use for gpu in status["gpus"] for use in gpu["jobs"] if use["id"] == job]
        assert use["budget_bytes"] // MIB == budget
        yield seen, taken, use["used_bytes"] // MIB
    finally:
        srun.communicate(timeout=60)


def check_cuda_jobs(cluster):
    """Under the default layers, a job sees half of its GPU and is held to that, and `status` agrees."""
    budgets = []
    for gpu in each_gpu(cluster):
        budgets.append(budget := gpu.memory // 2 // MIB)
        with greedy_job(cluster, budget) as (seen, taken, used):
            print(f"{gpu.uuid}: budget {budget} MiB, seen {seen}, taken {taken}, used {used}")
            assert seen == budget - min(RESERVE // MIB, budget // 2)
            assert budget - 1024 < taken <= used <= budget
    return budgets
