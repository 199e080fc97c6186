"""replay.py TRACE sends a real driver's recorded requests through ioctl, to the simulated kernel driver.

For each step and each size it prints a row of JSON, and it waits for a line of input after a step.
"""

import ctypes
import json
import re
import struct
import sys

ALLOC, FREE, VIDEO_MEMORY, CLIENT, NO_MEMORY = 0xC030462B, 0xC0104629, 0x40, 0x41, 0x51
descriptor, ioctl = ctypes.CDLL("libcuda.so.1").simgpu_descriptor(), ctypes.CDLL(None).ioctl
clients = {}  # by handle


def send(request, call, parameters=b""):
    """Gives the status and the parameters, as the kernel left them."""
    call, parameters = ctypes.create_string_buffer(call), ctypes.create_string_buffer(parameters, 2048)
    if request != FREE:
        struct.pack_into("Q", call, 16, ctypes.addressof(parameters))
    assert ioctl(descriptor, ctypes.c_ulong(request), call) == 0
    return struct.unpack_from("I", call, {ALLOC: 40, FREE: 12}.get(request, 28))[0], parameters.raw


def make(parent, handle, kind, size=0):
    """For a line that has no bytes. The frees of most objects were not recorded, so one may be in the way."""
    clients[handle] = client = handle if kind == CLIENT else clients[parent]
    if kind != CLIENT:
        send(FREE, struct.pack("4I", client, parent, handle, 0))
    return send(ALLOC, struct.pack("4I32x", client, parent, handle, kind), struct.pack("64xQ", size))


def tell(**row):
    print(json.dumps(row), flush=True)


def replay(lines):
    has_bytes = any(line.startswith("request") for line in lines)
    for line, following in zip(lines, [*lines[1:], ""]):
        word, *rest = line.split()
        if word == "request":
            request, parameters = int(rest[0], 16), b""
        elif word == "call":
            call = bytes.fromhex(rest[0])
        if word == "parameters" or (word == "call" and not following.startswith("parameters")):
            status, parameters = send(request, call, bytes.fromhex(rest[0]) if word == "parameters" else b"")
            clients[struct.unpack_from("I", call, 8)[0]] = struct.unpack_from("I", call)[0]
        elif word == "class" and not (has_bytes and rest[0] in ("80", "2080")):
            assert make(int(rest[4], 16), int(rest[6], 16), int(rest[0], 16))[0] == 0, line
        elif word == "alloc" and rest[0] == "refused":
            status = status if has_bytes else make(0x5C000002, 0x5CFFFFFF, VIDEO_MEMORY, int(rest[1]))[0]
            assert status == NO_MEMORY, line
        elif word == "alloc":
            if not has_bytes:
                status, parameters = make(int(rest[3], 16), int(rest[5], 16), VIDEO_MEMORY, int(rest[7]))
            assert (status, *struct.unpack_from("Q", parameters, 64)) == (0, int(rest[9])), line
        elif word == "free" and not has_bytes:
            handle = int(rest[0], 16)
            assert send(FREE, struct.pack("4I", clients[handle], 0, handle, 0))[0] == 0, line
        elif word == "info" and has_bytes:
            figures = dict(struct.iter_unpack("2I", parameters[4 : 4 + 8 * parameters[0]]))
            tell(index=int(rest[0], 16), real=int(rest[2]), shown=figures[int(rest[0], 16)])
        elif step := re.fullmatch(r"#### (.*): (\d+) MiB", line):
            tell(step=step[1], nvml=int(step[2]))
            sys.stdin.readline()


with open(sys.argv[1]) as file:
    replay(file.read().splitlines())
