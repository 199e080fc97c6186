"""Replaces the package while the Pythons of running jobs load the hook from it.

The hook is some thirty modules, which must be of one release. Every release enters it through ENTRY, so:

1. ENTRY is pointed at a whole copy of the new package.
2. When the Pythons that had read the old ENTRY are done, the package is replaced, ENTRY last.
3. When those that were sent to the copy are done, the copy can be removed.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import time
from collections.abc import Iterator
from pathlib import Path

from . import tree

ENTRY = "hook/__init__.py"
LOADING_SECONDS = 3  # the hook loads in about a hundredth of this

DIVERSION = """\
# An installation is under way, or was interrupted. Until one ends, the hook comes from a copy.
import sys

_top = sys.modules[__name__.partition(".")[0]]
_usual, _top.__path__, __path__ = _top.__path__, [{copy!r}], [{copy!r} + "/hook"]
try:
    with open(__path__[0] + "/__init__.py", "rb") as _file:
        exec(_file.read())
finally:
    _top.__path__ = _usual
"""


@contextlib.contextmanager
def diverted(installed: Path, new: Path) -> Iterator[None]:
    """The caller replaces `installed` with `new` meanwhile, and prunes the copy afterwards."""
    files = {name: path for name, path in tree.files_in(new).items() if not name.startswith("sources/")}
    modules = [name for name in files if name.endswith(".py")]
    if not (installed / ENTRY).exists() or filecmp.cmpfiles(installed, new, modules, False)[0] == modules:
        yield
        return
    copy = installed.with_name(f"shardguard-{os.urandom(4).hex()}")  # an earlier one may be in use
    for name, path in files.items():
        tree.place(path, copy / name)
    diversion = new.with_name("diversion.py")
    diversion.write_text(DIVERSION.format(copy=str(copy)))
    tree.place(diversion, installed / ENTRY)
    time.sleep(LOADING_SECONDS)
    yield
    time.sleep(LOADING_SECONDS)
