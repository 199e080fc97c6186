"""Three Jupyter kernels, started as a notebook server starts them, each of which takes that many MiB."""

import sys
from concurrent.futures import ThreadPoolExecutor

from jupyter_client.manager import run_kernel

CELL = f"from take import take; print(take('torch', {int(sys.argv[1])}, together=3))"


def notebook(_):
    with run_kernel(startup_timeout=240) as kernel:
        return kernel.execute_interactive(CELL, timeout=300)["content"]["status"]


with ThreadPoolExecutor(3) as pool:
    sys.exit(set(pool.map(notebook, range(3))) != {"ok"})
