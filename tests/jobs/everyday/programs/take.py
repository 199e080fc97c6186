"""Takes GPU memory with a framework: `take.py torch 3400`. It ends with an error when the memory runs out."""

import argparse
import ctypes
import sys
import tempfile
import time
from pathlib import Path

import probe

BLOCK = 200  # MiB
LINGER = 0.5  # seconds, for a real card's memory to be read from outside


class Cuda:
    """The driver API, as a compiled program with no framework uses it."""

    def __init__(self):
        self._driver, self._context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()

    def _call(self, name, *arguments):
        error = getattr(self._driver, name)(*arguments)
        if error:
            raise RuntimeError(f"{name}: {'out of memory' if error == 2 else error}")

    def allocate(self, device, size):
        if not self._context:
            self._call("cuInit", 0)
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
            self._call("cuCtxSetCurrent", self._context)
        self._call("cuMemAlloc_v2", ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(size))


FRAMEWORKS = {**probe.FRAMEWORKS, "cuda": Cuda}


def meet(count):
    """Waits until that many processes have got here, so that they hold their memory at the same time."""
    folder = Path("arrived")
    folder.mkdir(exist_ok=True)
    tempfile.mkdtemp(dir=folder)
    deadline = time.monotonic() + 240
    while len(list(folder.iterdir())) < count:
        if time.monotonic() > deadline:
            raise TimeoutError("the other processes never came")
        time.sleep(0.05)
    time.sleep(LINGER)


def take(name, mib, together=1):
    """Says how much it got, and whether that was all."""
    framework, held, outcome = FRAMEWORKS[name](), [], "done"
    try:
        while len(held) < mib // BLOCK:
            held.append(framework.allocate(0, BLOCK << 20))
    except Exception as error:
        # A refused context is a plain CUDA error, not the framework's own.
        if not any(words in str(error).lower() for words in ("out of memory", "oom when allocating")):
            raise
        outcome = "out of memory"
    finally:
        meet(together)
    return f"{outcome}: {len(held) * BLOCK} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=FRAMEWORKS)
    parser.add_argument("mib", type=int)
    parser.add_argument("--together", type=int, default=1, help="processes that run at the same time")
    options = parser.parse_args()
    result = take(options.framework, options.mib, options.together)
    sys.stdout.write(result + "\n")
    sys.exit(not result.startswith("done"))
