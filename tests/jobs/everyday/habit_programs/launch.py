"""Prints the two variables, and starts the probe in each of Python's ways."""

import ctypes
import multiprocessing
import os
import subprocess

import probe

PROBE = "./probe.py"


def worker():
    print(probe.probe(), end="")


if __name__ == "__main__":
    print("python:", os.environ.get("LD_PRELOAD"), os.environ.get("PYTHONPATH"), flush=True)
    subprocess.run(PROBE, check=True)
    subprocess.run(PROBE, env={}, check=True)
    subprocess.run(PROBE, env={**os.environ, "LD_PRELOAD": "./libown.so"}, shell=True, check=True)
    os.waitpid(os.posix_spawn(PROBE, [PROBE], {"PYTHONPATH": "/spawned"}), 0)
    os.environ.setdefault("PYTHONPATH", "/own")
    os.system(PROBE)
    ctypes.CDLL("libc.so.6").system(PROBE.encode())
    for method in ("fork", "spawn", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=worker)
        process.start()
        process.join()
    os.environ.clear()
    os.execv(PROBE, [PROBE])
