"""Takes GPU memory through NVIDIA's libraries, with nothing but Python: `driver.py WAY`."""

import ctypes
import os
import sys
import time
from ctypes import byref, c_size_t, c_uint64, c_void_p
from pathlib import Path

MIB, PIECE_MIB, TOO_MUCH_MIB = 1 << 20, 200, 6000
LINGER = 1  # seconds, for the memory to be read from outside
OUT_OF_MEMORY, NOT_SUPPORTED = 2, 801
RESOURCE_SM, GREEN_DEFAULT_STREAM = 1, 1
CL_GPU, CL_READ_WRITE = 4, 1
CL_OUT_OF_MEMORY = (-4, -5, -6)  # MEM_OBJECT_ALLOCATION_FAILURE, OUT_OF_RESOURCES, OUT_OF_HOST_MEMORY


class Refused(Exception):
    """By the library's usual error for a full card."""


class Missing(Exception):
    """What this machine lacks."""


def cuda(name, *arguments):
    function = getattr(ctypes.CDLL("libcuda.so.1"), name, None)
    error = function(*arguments) if function else NOT_SUPPORTED
    if error == NOT_SUPPORTED:
        raise Missing(f"this driver has no {name}")
    if error:
        raise (Refused if error == OUT_OF_MEMORY else RuntimeError)(f"{name} gave CUDA error {error}")


def start():
    cuda("cuInit", 0)
    cuda("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), 0)
    cuda("cuCtxSetCurrent", context)


def allocate(mib, piece=PIECE_MIB):
    for _ in range(mib // piece):
        cuda("cuMemAlloc_v2", byref(c_uint64()), c_size_t(piece * MIB))


def green():
    start()
    whole, part = (c_uint64 * 128)(), (c_uint64 * 128)()  # each has room for a CUdevResource
    cuda("cuDeviceGetDevResource", 0, whole, RESOURCE_SM)
    cuda("cuDevSmResourceSplitByCount", part, byref(ctypes.c_uint(1)), whole, None, 0, 16)
    cuda("cuDevResourceGenerateDesc", byref(description := c_void_p()), part, 1)
    cuda("cuGreenCtxCreate", byref(made := c_void_p()), description, 0, GREEN_DEFAULT_STREAM)
    cuda("cuCtxFromGreenCtx", byref(context := c_void_p()), made)
    cuda("cuCtxSetCurrent", context)
    allocate(TOO_MUCH_MIB)


def mps_client():
    """One of two, of which each alone would fit."""
    from take import meet

    try:
        start()
        allocate(TOO_MUCH_MIB // 2)
    finally:
        meet(2)


def opencl():
    """NVIDIA's OpenCL takes a buffer's memory at its first use."""
    Path("vendors").mkdir()  # a container often has the driver's library without this file
    Path("vendors/nvidia.icd").write_text("libnvidia-opencl.so.1\n")
    os.environ["OCL_ICD_VENDORS"] = f"{os.getcwd()}/vendors/"
    try:
        cl = ctypes.CDLL("libOpenCL.so.1")
    except OSError:
        raise Missing("it needs libOpenCL.so.1") from None

    def check(name, error):
        if error:
            raise (Refused if error in CL_OUT_OF_MEMORY else RuntimeError)(
                f"{name} gave OpenCL error {error}"
            )

    def call(name, *arguments):
        check(name, getattr(cl, name)(*arguments))

    def create(name, *arguments):
        getattr(cl, name).restype = c_void_p
        made = c_void_p(getattr(cl, name)(*arguments, byref(error := ctypes.c_int())))
        check(name, error.value)
        return made

    if cl.clGetPlatformIDs(1, byref(platform := c_void_p()), None) or not platform:
        raise Missing("it needs NVIDIA's OpenCL driver")
    call("clGetDeviceIDs", platform, c_uint64(CL_GPU), 1, byref(device := c_void_p()), None)
    context = create("clCreateContext", None, 1, byref(device), None, None)
    queue, size = create("clCreateCommandQueue", context, device, c_uint64(0)), c_size_t(PIECE_MIB * MIB)
    for _ in range(TOO_MUCH_MIB // PIECE_MIB):
        buffer = create("clCreateBuffer", context, c_uint64(CL_READ_WRITE), size, None)
        call("clEnqueueFillBuffer", queue, buffer, b"ones", c_size_t(4), c_size_t(0), size, 0, None, None)
        call("clFinish", queue)


def greedy(most_mib):
    """Takes all that it can, prints its process id, and keeps the memory until its input ends."""
    start()
    for mib, piece in ((int(most_mib), 256), (256, 16), (32, 2)):
        try:
            allocate(mib, piece)
        except Refused:
            continue
    print(os.getpid(), flush=True)
    sys.stdin.read()
    sys.exit()


try:
    globals()[sys.argv[1]](*sys.argv[2:])
    outcome = "done: it got all of its memory"
except Refused as error:
    outcome = f"refused: {error}"
except Missing as error:
    outcome = f"cannot run: {error}"
time.sleep(LINGER)
sys.stdout.write(outcome + "\n")
