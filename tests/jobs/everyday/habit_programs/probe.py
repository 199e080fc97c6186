#!/usr/bin/python3
"""Ends each habit: prints what it sees of its environment, then takes more GPU memory than a shard has.

What it prints must not depend on shardguard. What does depend on it goes to a file in reports/.
`probe.py torch` takes the memory with PyTorch instead of the driver API.
"""

import ctypes
import json
import os
import re
import sys

HERE = os.path.dirname(os.path.realpath(__file__))
WANTED, BLOCK = 6000, 200  # MiB
OUT_OF_MEMORY = 2
PRELOADS = r"/(lib(?:own|other|tcmalloc|fakeroot|stdbuf|asan|shardguard))[^/\n]*$"
CAP_VARIABLES = ("SHARDGUARD_", "PYTORCH_", "XLA_", "APPTAINERENV_SHARDGUARD_")


def mapped():
    with open("/proc/self/maps") as maps:
        return set(re.findall(PRELOADS, maps.read(), re.MULTILINE))


def first_preload():
    """Of libown and libother, the one whose symbols win."""
    try:
        return ctypes.CFUNCTYPE(ctypes.c_char_p)(("preload_name", ctypes.CDLL(None)))().decode()
    except AttributeError:
        return None


def has_hook():
    finders = [getattr(type(finder), "find_spec", None) for finder in sys.meta_path]
    return any("/hook/" in find.__code__.co_filename for find in finders if hasattr(find, "__code__"))


def driver_allocator():
    # By its path, since a habit may have cleared LD_LIBRARY_PATH.
    driver, handle = ctypes.CDLL(f"{HERE}/gpus/libcuda.so.1"), ctypes.c_void_p()

    def call(name, *arguments):
        error = getattr(driver, name)(*arguments)
        assert error in (0, OUT_OF_MEMORY), f"{name} gave error {error}"
        return not error

    call("cuInit", 0)
    ready = call("cuDevicePrimaryCtxRetain", ctypes.byref(handle), 0) and call("cuCtxSetCurrent", handle)
    return lambda: ready and call("cuMemAlloc_v2", ctypes.byref(handle), ctypes.c_size_t(BLOCK << 20))


def torch_allocator():
    import torch

    tensors = []

    def allocate():
        try:
            tensors.append(torch.empty(BLOCK << 20, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            return False
        return True

    return allocate


def probe(allocator=driver_allocator):
    """Gives the lines to print."""
    seen = [f"{name}={os.environ.get(name, '(unset)')}" for name in ("LD_PRELOAD", "PYTHONPATH")]
    seen += [f"mapped={','.join(sorted(mapped() - {'libshardguard'}))}", f"first={first_preload()}"]
    lines = f"probe: {' '.join(seen)}\nsys.path: {' '.join(sys.path)}\n"
    report = {"library": "libshardguard" in mapped(), "hook": has_hook(), "taken": 0}
    report["variables"] = sorted(name for name in os.environ if name.startswith(CAP_VARIABLES))
    allocate = allocator()
    while report["taken"] < WANTED and allocate():
        report["taken"] += BLOCK
    with open(f"{HERE}/reports/{os.urandom(8).hex()}", "w") as file:
        json.dump(report, file)
    return lines


if __name__ == "__main__":
    sys.stdout.write(probe(torch_allocator if sys.argv[1:] == ["torch"] else driver_allocator))
