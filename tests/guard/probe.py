"""Drives programs/probe.c: a CUDA process, over any driver, whose every call the test chooses."""

import os
import re
import select
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from tests.guard.toolchain import FUNCTIONS, HOOKS

MIB = 1 << 20
OUT = bytes(8)  # an argument through which the call gives a number back
SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, UNKNOWN = 0, 1, 2, 201, 999
RTLD_DEFAULT, RTLD_NEXT = 0, -1
STOP = -1
ROUTES = ("linked", "dlsym", "cuGetProcAddress")
PATIENCE = 120  # seconds after which a process counts as hung


class RefusedError(Exception):
    """The driver's answer was CUDA_ERROR_OUT_OF_MEMORY."""


class DriverError(Exception):
    """It was another error."""


def _word(argument):
    if isinstance(argument, str):
        argument = argument.encode() + b"\0"
    return "x" + argument.hex() if isinstance(argument, bytes) else str(argument % 2**64)


class Probe:
    """`probe.cuMemAlloc_v2(OUT, size)` calls the driver, raises for an error, and gives what came out."""

    def __init__(self, argv, env, route="cuGetProcAddress", start=subprocess.Popen, **options):
        self.route, self.context = route, None
        self._errors = tempfile.TemporaryFile()
        options = {"stderr": self._errors, **options}
        self.process = start(argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
        self._addresses, self._driver = {}, None

    def send(self, address, *arguments):
        self.say(" ".join(map(_word, (address, *arguments))))

    def say(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        self.process.stdin.flush()

    def hear(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "the process hangs"
        line = self.process.stdout.readline().decode()
        assert line, f"the process ended with {self.process.wait()}: {self.messages}"
        return line.strip()

    def receive(self):
        """The result as a register holds it, and then the buffers."""
        result, *buffers = self.hear().split()
        return [int(result), *map(bytes.fromhex, buffers)]

    def call(self, address, *arguments):
        self.send(address, *arguments)
        return self.receive()

    def own(self, name):
        """The address of a function of the program's, or of one that it was linked with."""
        if ("own", name) not in self._addresses:
            self.say(name)
            self._addresses["own", name] = int(self.hear())
        return self._addresses["own", name]

    def run(self, name, *arguments):
        """The result of a function of the program's, or of the C library's."""
        return self.call(self.own(name) or self.dlsym(RTLD_DEFAULT, name), *arguments)[0]

    def dlopen(self, name, mode=os.RTLD_NOW):
        return self.run("dlopen", str(name), mode)

    def dlsym(self, handle, name):
        return self.run("look_up", handle, name)

    def dlerror(self):
        return self.call(self.own("copy_error"), bytes(512))[1].rstrip(b"\0").decode() or None

    @property
    def driver(self):
        self._driver = self._driver or self.dlopen("libcuda.so.1")
        assert self._driver, self.dlerror()
        return self._driver

    def use_driver(self, handle):
        self._driver = handle

    def proc_address(self, name, version, flags=0):
        """What cuGetProcAddress_v2 gives: its result, the address and the status. 7: left untouched."""
        untouched = struct.pack("q", 7)
        ask = self.address("cuGetProcAddress_v2")
        result, _, address, status = self.call(ask, name, untouched, version, flags, untouched)
        return result % 2**32, *struct.unpack("QI4x", address + status)

    def address(self, symbol):
        """A driver function, reached by this probe's route."""
        if symbol not in self._addresses:
            function = FUNCTIONS.get(symbol)
            if self.route == "linked" and function in HOOKS:
                found = self.own(symbol)
            elif function and self.route == "cuGetProcAddress" and symbol != "cuGetProcAddress_v2":
                found = self.proc_address(function.name, function.version, function.flags)[1]
            else:
                found = self.dlsym(self.driver, symbol)
            assert found, f"no {symbol}"
            self._addresses[symbol] = found
        return self._addresses[symbol]

    def __getattr__(self, symbol):
        if not symbol.startswith("cu"):
            raise AttributeError(symbol)

        def checked(*arguments):
            result, *buffers = self.call(self.address(symbol), *arguments)
            if result := result % 2**32:
                raise (RefusedError if result == OUT_OF_MEMORY else DriverError)(result, symbol)
            given = [argument for argument in arguments if not isinstance(argument, int)]
            outs = [int.from_bytes(new, "little") for old, new in zip(given, buffers) if old is OUT]
            return outs[0] if len(outs) == 1 else outs

        return checked

    def start(self, device=0):
        """Makes the device's primary context current, as the runtime does."""
        self.cuInit(0)
        self.context = self.cuDevicePrimaryCtxRetain(OUT, device)
        self.cuCtxSetCurrent(self.context)
        return self

    def allocate(self, mib):
        return self.cuMemAlloc_v2(OUT, int(mib * MIB))

    def begin_allocation(self, mib):
        """On another thread, whose result `end_call` gives."""
        self.run("give_threads_context", self.address("cuCtxSetCurrent"), self.context)
        return self.run("begin_call", self.address("cuMemAlloc_v2"), mib * MIB, 0)

    def free_mib(self):
        return self.cuMemGetInfo_v2(OUT, OUT)[0] / MIB

    def fill(self, mib=64, allocate=None):
        """Allocates pieces until one is refused, and gives the MiB that it got."""
        for count in range(10_000):
            try:
                (allocate or self.allocate)(mib)
            except RefusedError:
                return count * mib
        raise AssertionError("nothing was refused")

    def interfere(self, call="", skip=0, result=SUCCESS, milliseconds=0):
        """Has the simulated driver fail, delay or STOP at one call whose name begins so."""
        self.call(self.dlsym(self.driver, "simgpu_interfere"), self.own("interfere"))
        self.run("choose_call", call, skip, result, milliseconds)

    def stop_interfering(self):
        """Says whether the chosen call came."""
        struck = self.run("has_struck") % 2**32
        self.run("choose_call", "", -1, 0, 0)
        return struck

    def wait_for_interference(self):
        self.wait_until(lambda: self.run("has_struck") % 2**32)

    def unguarded(self, symbol):
        """The simulated driver's own function."""
        return self.call(self.dlsym(self.driver, "simgpu_export"), symbol)[0]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, "the process hangs"
            time.sleep(0.001)

    def wait_until_napping(self):
        """Until it has slept a few times, as the library does when it waits, or has answered."""

        def sleeps():
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.M)[1])

        enough = sleeps() + 5
        self.wait_until(lambda: sleeps() >= enough or select.select([self.process.stdout], [], [], 0)[0])

    def wait_until_stopped(self):
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    @property
    def messages(self):
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace").splitlines()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        """Ends the process, and gives what it wrote to standard error."""
        self.kill()
        messages = self.messages
        for file in (self.process.stdin, self.process.stdout, self._errors):
            file.close()
        return messages
