"""Lets a deb or an rpm replace the hook while the Pythons of running jobs load it.

    python3 packaging/handover.py ROOT FOLDER

The hook's modules must be of one release, but dpkg and rpm replace them one by one, the entry among them.
So this changes the entry in the staged ROOT, and writes two shell fragments into FOLDER:

- `before` unpacks a whole copy of the new modules, and sends every Python there. It carries that copy
  itself, since it runs before the package's files exist.
- `after` sends the Pythons back, and removes the copy.

`make install` does the same, but can replace the entry last.
"""

import base64
import hashlib
import io
import py_compile
import sys
import tarfile
import textwrap
from pathlib import Path

PACKAGES = "usr/lib/shardguard/python"
ENTRY = "hook/__init__.py"
LOADING_SECONDS = 3  # the hook loads in about a hundredth of this

PACKAGED_ENTRY = """\
import os
import sys

# While a package upgrade is under way, or after one was interrupted, the hook comes from a copy.
_copy = os.path.dirname(__path__[0]) + "-{digest}"
if os.path.exists(_copy + "/in-use"):
    _top = sys.modules[__name__.partition(".")[0]]
    _usual, _top.__path__, __path__ = _top.__path__, [_copy], [_copy + "/hook"]
    try:
        with open(__path__[0] + "/__init__.py", "rb") as _file:
            exec(_file.read())
    finally:
        _top.__path__ = _usual
else:
{entry}"""

BEFORE = """\
# Until the upgrade ends, running jobs load the Python hook from a copy of this package's own modules.
set -e
own=${{DPKG_ROOT:-}}/{packages}/shardguard
copy=$own-{digest}
if [ -e "$own/{entry}" ]; then
	if [ ! -e "$copy/in-use" ]; then
		(umask 022 && mkdir -p "$copy" && base64 -d | tar -xz -C "$copy") <<'END'
{archive}END
		touch "$copy/in-use"
	fi
	install -m644 "$copy/entry" "$own/{entry}.new"
	mv -f "$own/{entry}.new" "$own/{entry}"
	sleep {seconds}
fi
"""

AFTER = """\
# Running jobs load the Python hook from its usual place again.
set -- "${{DPKG_ROOT:-}}/{packages}"/shardguard-????????
if [ -d "$1" ]; then
	for copy; do rm -f "$copy/in-use"; done
	sleep {seconds}
	rm -rf "$@"
fi
"""


def archive_of(files: dict[str, bytes]) -> str:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1  # tar warns of a time of 0
            archive.addfile(member, io.BytesIO(content))
    return base64.encodebytes(buffer.getvalue()).decode()


def main(root: Path, folder: Path) -> None:
    own = root / PACKAGES / "shardguard"
    paths = [path for path in sorted(own.rglob("*.py")) if own / "sources" not in path.parents]
    files = {str(path.relative_to(own)): path.read_bytes() for path in paths}
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:8]
    usual_entry = textwrap.indent(files[ENTRY].decode(), "    ")
    files["entry"] = PACKAGED_ENTRY.format(digest=digest, entry=usual_entry).encode()
    (own / ENTRY).write_bytes(files["entry"])
    py_compile.compile(str(own / ENTRY), dfile=f"/{PACKAGES}/shardguard/{ENTRY}", doraise=True)

    names = {"packages": PACKAGES, "entry": ENTRY, "digest": digest, "seconds": LOADING_SECONDS}
    (folder / "before").write_text(BEFORE.format(archive=archive_of(files), **names))
    (folder / "after").write_text(AFTER.format(**names))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
