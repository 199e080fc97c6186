"""A program that keeps a GPU busy: burn.py KIND PTX. It needs only Python, and PyTorch for `resnet`.

It prints a line when it is ready, and reads the monotonic times between which to measure. It starts at once,
and in the end prints its batches a second, its time slice and whether its kernels ran.
"""

import ctypes
import json
import sys
import time
from ctypes import byref, c_size_t, c_void_p

MULTIPROCESSOR_COUNT = 16
# A kernel's rounds, its blocks for each multiprocessor, and the kernels between two synchronisations.
KINDS = {"saturating": (20_000, 8, 50), "long": (4_000_000, 8, 1), "chatty": (300, 1, 20)}


def kernels(kind, ptx):
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        result = getattr(cuda, name)(*arguments)
        assert not result, f"{name} gave CUDA error {result}"

    context, module, kernel, count = c_void_p(), c_void_p(), c_void_p(), ctypes.c_int()
    place, stored = c_size_t(), ctypes.c_float()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuDeviceGetAttribute", byref(count), MULTIPROCESSOR_COUNT, 0)
    call("cuModuleLoadData", byref(module), ptx.encode())
    call("cuModuleGetFunction", byref(kernel), module, b"spin")
    call("cuMemAlloc_v2", byref(place), c_size_t(4))
    rounds, blocks, depth = KINDS[kind]
    rounds = ctypes.c_uint32(rounds)

    def batch():
        arguments = (c_void_p * 2)(ctypes.addressof(place), ctypes.addressof(rounds))
        for _ in range(depth):
            call("cuLaunchKernel", kernel, blocks * count.value, 1, 1, 1024, 1, 1, 0, None, arguments, None)
        call("cuCtxSynchronize")

    batch()
    call("cuMemcpyDtoH_v2", byref(stored), place, c_size_t(4))
    return batch, stored.value == 2


def resnet():
    import torch
    import torchvision

    model, images = torchvision.models.resnet50().cuda(), torch.randn(24, 3, 224, 224, device="cuda")
    optimiser = torch.optim.SGD(model.parameters(), 1e-6)

    def batch():
        optimiser.zero_grad()
        loss = model(images).square().mean()
        loss.backward()
        optimiser.step()
        loss.item()

    for _ in range(5):
        batch()
    return batch, True


batch, has_run = resnet() if sys.argv[1] == "resnet" else kernels(*sys.argv[1:])
print("ready", flush=True)
start, end = map(float, input().split())
ends = []
while (now := time.monotonic()) < end:
    if now >= start:
        ends.append(now)
    batch()
assert len(ends) > 1, "no whole batch ran in the time"
time_slice = getattr(ctypes.CDLL(None), "shardguard_slice", lambda device: 0)(0)
print(json.dumps([(len(ends) - 1) / (ends[-1] - ends[0]), time_slice, has_run]), flush=True)
sys.stdin.read()  # its end would lengthen the slices of the job's other processes
