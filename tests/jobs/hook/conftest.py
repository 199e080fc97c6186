"""SHARDGUARD_TEST_PYTHONS="2.7 3.6 3.14" adds those Pythons, from conda-forge through micromamba."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardguard
from shardguard.layers.apply import apply_layers
from shardguard.layers.files import Files
from shardguard.plan import MIB, Gpu, Plan
from shardguard.settings import Settings
from tests.helpers.prepared import prepared

PACKAGE = Path(shardguard.__file__).parent
VERSIONS = os.environ.get("SHARDGUARD_TEST_PYTHONS", "").split()
SUPPORTED = [version for version in VERSIONS if tuple(map(int, version.split("."))) >= (3, 6)]

# Enough of a framework to be patched. The real ones are in tests/jobs/frameworks.
STAND_IN = {
    "jaxlib/__init__.py": "",
    "jaxlib/xla_client.py": """
import os
def generate_pjrt_gpu_plugin_options():
    return {k: v for k, v in os.environ.items() if k.startswith("XLA_") and k.endswith("_FRACTION")}
def make_c_api_client(plugin_name, options=None):
    return options
""",
}


def _interpreter(version):
    if version == "this":
        return sys.executable
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", f"python={version}", "-p"]
    prefix = prepared(f"python-{version}", lambda folder: subprocess.run([*create, folder], check=True))
    return str(prefix / "bin/python")


class Job:
    """Runs programs in `folder`, as a step with a quarter of a 16 GiB GPU would."""

    def __init__(self, python, folder):
        self.python, self.folder = python, folder
        self.write(STAND_IN)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    @staticmethod
    def env(layers="env,python", package=PACKAGE, **users):
        plan = Plan("0", 512 * MIB, False, [Gpu("0", "", 16384 * MIB, 4, 1, 1, 1)])
        files = Files(str(package), guard="libm.so.6")
        apply_layers(users, plan, Settings([f"layers={layers}"]).layers, files)
        return users

    def run(self, program, env=None, exports="", stderr=""):
        """What the program printed. `exports` follow the launch, as in a job script."""
        self.write({"scripts/program.py": program})
        script = (f"export {exports}; " if exports else "") + 'exec "$0" -B scripts/program.py'
        env = self.env(PYTHONPATH=str(self.folder)) if env is None else env
        result = subprocess.run(
            ["/bin/sh", "-c", script, self.python], env=env, cwd=self.folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        self.stderr = result.stderr
        assert stderr is None or result.stderr == stderr
        return result.stdout.strip()


@pytest.fixture(params=["this", *SUPPORTED])
def job(request, tmp_path):
    return Job(_interpreter(request.param), tmp_path)


@pytest.fixture(params=["this", *VERSIONS])
def job_on_any_python(request, tmp_path):
    return Job(_interpreter(request.param), tmp_path)
