"""Debian packages that the tests unpack instead of installing."""

import subprocess


def extract(folder):
    """Replaces the .deb files in `folder` with their contents."""
    for package in folder.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, folder], check=True)
        package.unlink()


def library_path(folder):
    """The LD_LIBRARY_PATH for what was extracted there."""
    return ":".join(map(str, folder.glob("**/lib/*-linux-gnu")))
