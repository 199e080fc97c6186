"""The real tools of the habits, in the tests' cache. A script finds the folder of `lmod` in $LMOD, and so on.

gdb, valgrind, fakeroot, Node and the JDK are the system's, and `make test SUITE=everyday` installs them.
"""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from tests.helpers import debs
from tests.helpers.cache import cache_dir
from tests.helpers.prepared import prepared
from tests.jobs.containers.jobs import LINKS
from tests.jobs.frameworks import environments

PROGRAMS = Path(__file__).with_name("habit_programs")
HAS_32_BITS = platform.machine() == "x86_64"
RAY = "2.61.0"


def _prepared(name, inputs, make):
    return prepared(f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}", make)


def _unpacked(*packages):
    def unpack(folder):
        folder.mkdir()
        download = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", "download", *packages]
        subprocess.run(download, cwd=folder, check=True)
        debs.extract(folder)

    return _prepared(packages[0], packages, unpack)


def _from_conda_forge(*packages):
    def create(prefix):
        assert shutil.which("micromamba"), "the habits need micromamba"
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True
        )

    return _prepared(packages[0].partition("=")[0], packages, create)


def _built(name, script):
    """The folder in which a shell script has compiled programs from $SOURCES."""

    def build(folder):
        folder.mkdir()
        env = {**os.environ, "SOURCES": str(PROGRAMS)}
        subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True)

    sources = [path.read_bytes() for path in sorted(PROGRAMS.glob("*.*")) if path.name in script]
    return _prepared(f"habits-{name}", (script, sources), build)


def shell(name):
    if name in ("bash", "dash"):
        return Path("/bin", name)
    return next(_unpacked(name).glob(f"**/bin/{name}"))


def preloads():
    compile_as = """cc -shared -fPIC -DNAME='"{0}"' "$SOURCES/preload.c" -o lib{0}.so\n""".format
    return _built("preloads", compile_as("own") + compile_as("other"))


def _c_programs():
    script = """
        cc -shared -fPIC -DNAME='"new"' "$SOURCES/preload.c" -o libold.so
        cc "$SOURCES/needs_preload.c" -L. -lold -Wl,-rpath,"$PWD" -o needs-preload
        cc -shared -xc /dev/null -o libold.so
        cc "$SOURCES/launch.c" -pthread -o launch
        for sanitizer in address leak thread undefined; do
            cc "$SOURCES/launch.c" -pthread -fsanitize=$sanitizer -o launch-$sanitizer
        done
    """
    return _built("c", script)


def _i386():
    libc = next(_unpacked("libc6-i386").glob("**/lib32/libc.so.6"))
    loader = f"-Wl,-rpath,{libc.parent},--dynamic-linker={libc.parent}/ld-linux.so.2"
    return _built("i386", f'cc -m32 -nostdlib "$SOURCES/hello32.c" {libc} {loader} -o hello32')


def _go():
    root = _unpacked("golang-1.19-go", "golang-1.19-src") / "usr/lib/go-1.19"
    build = f'GOROOT={root} GOCACHE=$PWD/cache GOPROXY=off {root}/bin/go build "$SOURCES/launch.go"'
    return _built("go", f"{build}; rm -r cache")


def _ray():
    def install(venv):
        subprocess.run([environments.SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv], check=True)
        pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--quiet"]
        subprocess.run([*pip, "--no-cache-dir", f"ray=={RAY}"], check=True)

    return prepared(f"ray-{RAY}", install)


def _charliecloud():
    """It has `ch-run`, and an `image` of a few links, with mount points for /usr, the cache and the job."""
    root = _unpacked("charliecloud-runtime", "libfuse3-3", "libsquashfuse0", "liblzo2-2")
    libraries = f"LD_LIBRARY_PATH=$LD_LIBRARY_PATH:{debs.library_path(root)}"
    cache = cache_dir("frameworks").parent
    script = f"""
        printf '#!/bin/sh\\n%s\\n' '{libraries} exec {root}/usr/bin/ch-run -b /usr -b {cache} "$@"' > ch-run
        chmod +x ch-run
        mkdir image && cd image
        mkdir -p dev etc job proc sys tmp usr .{cache}
        touch etc/passwd etc/group
        for name in {" ".join(LINKS)}; do ln -s usr/$name $name; done
    """
    return _built("charliecloud", script)


TOOLS = {
    "c": _c_programs,
    "charliecloud": _charliecloud,
    "conda": functools.partial(_from_conda_forge, "conda=26.7.3", "python=3.12"),
    "go": _go,
    "i386": _i386,
    "java": functools.partial(_built, "java", 'javac -d . "$SOURCES/Launch.java"'),
    "lmod": lambda: _from_conda_forge("lmod=8.7.25") / "lmod/lmod",
    "mpich": functools.partial(_from_conda_forge, "mpich=5.0.2"),
    "ray": _ray,
    "tcmalloc": lambda: next(_unpacked("libtcmalloc-minimal4").glob("usr/lib/*-linux-gnu")),
    "torch": lambda: Path(environments.python(environments.NEW_TORCH)).parent.parent,
    "uv": functools.partial(_from_conda_forge, "uv=0.12.21"),
}
