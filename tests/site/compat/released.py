"""A released commit, built by its own Makefile. By default it is the one that docs/compatibility.md names."""

import re
import subprocess
import tempfile
from pathlib import Path

from shardguard.installation import Installation
from tests.helpers.cache import cache_dir
from tests.helpers.clusters import CHECKOUT

PAGE = CHECKOUT / "docs/compatibility.md"
FIRST = "0966af0"  # 0.1.0


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, **options)
    assert result.returncode == 0, f"{command} failed: {result.stderr.decode(errors='replace')}"
    return result.stdout


def _git(*arguments):
    # Under sudo or in a container, the checkout belongs to another user than the tests.
    return _run("git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT, *arguments)


def source(named=None):
    """Its files. Fails, even with a warm cache, in a clone that lacks the commit: `git fetch --unshallow`."""
    (named,) = [named] if named else re.findall(r"\bcommit `([0-9a-f]{7,40})`", PAGE.read_text())
    commit = _git("rev-parse", "--verify", f"{named}^{{commit}}").decode().strip()
    folder = cache_dir("released") / commit
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        _run("tar", "-x", "-C", draft, input=_git("archive", commit))
        draft.rename(folder)
    return folder


def install(prefix, named=None):
    """Its build folder is inside its cached source, so no object file is shared with the present build."""
    folder = source(named)
    _run("make", "-s", "install", f"PREFIX={prefix}", f"BUILD={folder}/build", cwd=folder)
    return Installation(prefix)
