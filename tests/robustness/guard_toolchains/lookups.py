"""Run with NVIDIA's driver on the library path, it prints as JSON what lookups give, by symbol.

    lookups.py driver < QUESTION            every name, revision and flag that the question lists
    lookups.py LIBCUDART < QUESTION         the driver's functions that the runtime holds once it has started

A symbol gets a star where its address is in the driver layer. One that is no symbol's is "?".
"""

import ctypes
import json
import struct
import sys
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path

UNTOUCHED = 7
question = json.load(sys.stdin)
cuda = ctypes.CDLL("libcuda.so.1")


def ranges(library):
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if library in line]
    return [range(*(int(end, 16) for end in line[0].split("-"))) for line in lines]


guard, driver = ranges("libshardguard"), ranges("libcuda.so")
names = {0: None, UNTOUCHED: "untouched"}
for symbol, offset in question["offsets"].items():
    address = ctypes.cast(cuda[symbol], c_void_p).value
    names.setdefault(driver[0].start + offset, symbol)
    if any(address in mapped for mapped in guard):
        names[address] = symbol + "*"


def ask(name, version, flags):
    first, second, status = c_uint64(UNTOUCHED), c_uint64(UNTOUCHED), c_int(UNTOUCHED)
    arguments = version, c_uint64(flags)
    old = cuda.cuGetProcAddress(name.encode(), byref(first), *arguments)
    new = cuda.cuGetProcAddress_v2(name.encode(), byref(second), *arguments, byref(status))
    return f"{old} {names.get(first.value, '?')} {new} {names.get(second.value, '?')} {status.value}"


def held_by_runtime(path):
    status = ctypes.CDLL(path)[question["entry"]](byref(c_int()))
    data = ctypes.string_at(
        ranges(Path(path).resolve().name)[0].start + question["data"][0], question["data"][1]
    )
    words = [word for (word,) in struct.iter_unpack("Q", data[: len(data) // 8 * 8])]
    return {"status": status, "held": [names[word] for word in words if word > UNTOUCHED and word in names]}


if sys.argv[1] == "driver":
    cases = [(n, v, f) for n in question["names"] for v in question["versions"] for f in (0, 1, 2)]
    json.dump({"{} {} {}".format(*case): ask(*case) for case in cases}, sys.stdout)
else:
    json.dump(held_by_runtime(sys.argv[1]), sys.stdout)
