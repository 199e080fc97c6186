import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import chroots
from tests.helpers.cache import cache_dir


class Checkout:
    """A copy of the working tree, which a test may build in or remove."""

    def __init__(self, parent):
        self.path = Path(f"{parent}{chroots.copy_checkout(parent, '/checkout')}")

    def make(self, *arguments, check=True, **options):
        command = ["make", "-s", f"BUILD={cache_dir('build-packages')}", *map(str, arguments)]
        result = subprocess.run(command, cwd=self.path, capture_output=True, text=True, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def remove(self):
        shutil.rmtree(self.path)


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("copy"))


@pytest.fixture
def disposable_checkout(tmp_path):
    return Checkout(tmp_path)
