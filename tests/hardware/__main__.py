"""Runs the checks on this machine's first GPU, which must be idle. Other flags, such as -k, go to pytest."""

import argparse
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

import pytest

from shardguard.sandbox.cluster import public_folder, temporary_root

pytest.register_assert_rewrite("tests.hardware.each_gpu", "tests.jobs")

from tests.hardware import machine  # noqa: E402
from tests.hardware.report import Report  # noqa: E402
from tests.hardware.runner import Runner  # noqa: E402

SECONDS = 450  # with the clean-up, under eight minutes
LONGEST_PATH = 38  # of the kit's folder, under which Slurm's sockets lie


def confine(scratch):
    """Has temporary files and the frameworks' caches go there."""
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), PYTHONDONTWRITEBYTECODE="1")
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch))
    os.environ.pop("XDG_CACHE_HOME", None)
    tempfile.tempdir = None


def main():
    parser = argparse.ArgumentParser(prog="run", description=__doc__, allow_abbrev=False)
    parser.add_argument("--seconds", type=int, default=SECONDS, help="when to stop; default: %(default)s")
    parser.add_argument("--report", type=Path, default="build/gpu-report", help="a folder for the results")
    options, flags = parser.parse_known_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    if machine.KIT and (temporary_root() != machine.KIT or len(machine.KIT) > LONGEST_PATH):
        sys.exit(
            f"shardguard: move {machine.KIT} to where every user can enter it, such as /var/tmp. "
            f"Its path may have {LONGEST_PATH} letters, digits, dots and dashes."
        )
    os.umask(0o022)  # jobs may run as another user
    os.environ.update(CUDA_DEVICE_ORDER="PCI_BUS_ID", OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="2")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    sys.stdout.reconfigure(line_buffering=True)  # a fork ends without flushing
    scratch = public_folder("sg-")
    try:
        confine(scratch)
        runner = Runner(Report(options.report.absolute()), scratch, options.seconds)
        # A fork writes its output to a file of its own, and the report replaces pytest's.
        own = ["--capture=no", "-qq", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
        status = pytest.main([*own, *flags, os.path.dirname(__file__)], plugins=[runner])
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return status or int(not runner.has_passed and "--collect-only" not in flags)


sys.exit(main())
