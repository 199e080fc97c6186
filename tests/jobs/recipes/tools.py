"""One virtual environment with the tools of requirements.txt, in the tests' cache."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers.clusters import PYTHON
from tests.helpers.prepared import prepared

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
UV = "uv==0.13.8"  # with their dependencies they are over 150 packages, for which pip is slow
# The jobs' user cannot write byte code, and compiling every module would take longer than the tests.
IMPORTS = (
    "batchspawner.singleuser, dask_jobqueue, distributed.cli.dask_worker, hydra._internal.hydra, "
    "ipykernel.debugger, ipykernel.kernelapp, jupyter_server.serverapp, jupyterhub.app, "
    "jupyterhub.singleuser, nbclient.cli, ray, snakemake.cli, snakemake.report, snakemake.workflow, "
    "snakemake_executor_plugin_slurm, submitit"
)


def _install(venv):
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", venv], check=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, UV], check=True)
        uv = [f"{folder}/bin/uv", "pip", "install", "--quiet", "--no-cache", "--python", venv / "bin/python"]
        subprocess.run([*uv, "--requirement", REQUIREMENTS], check=True)
    subprocess.run([venv / "bin/python", "-I", "-Xfrozen_modules=off", "-c", f"import {IMPORTS}"], check=True)


def folder():
    """The folder of their commands."""
    digest = hashlib.sha256(REQUIREMENTS.read_bytes()).hexdigest()[:12]
    return prepared(f"recipes-{digest}", _install) / "bin"
