"""The Python that the plugin embeds, and the Slurm that it is built for."""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ..errors import SetupError

HEADERS = "slurm-smd-dev for SchedMD's debs, libslurm-dev for Debian's or Ubuntu's, slurm-devel for rpms"
SYSTEM_PYTHONS = ("/usr/bin/python3", *(f"/usr/bin/python3.{minor}" for minor in range(20, 8, -1)))

ASK_PYTHON = """
import json, os, sys, sysconfig
get = sysconfig.get_config_var
print(json.dumps({
    "program": os.path.realpath(sys.executable), "version": sys.version_info[:2], "home": sys.base_prefix,
    "stdlib": os.path.dirname(os.__file__), "dynload": get("DESTSHARED"), "include": get("INCLUDEPY"),
    "library": os.path.join(get("LIBDIR"), get("INSTSONAME") or ""),
}))
"""


def run(command: Sequence[str | Path], failure: str, stdin: str = "", cwd: Path | None = None) -> str:
    """Gives the command's output. `failure` starts the message of the SetupError if it fails."""
    try:
        result = subprocess.run(command, input=stdin, cwd=cwd, capture_output=True, errors="replace")
    except OSError as error:
        raise SetupError(f"{failure}: cannot run {command[0]}: {error.strerror}") from None
    if result.returncode != 0:
        raise SetupError(f"{failure}:\n{(result.stdout + result.stderr).strip()}")
    return result.stdout


def hidden_from_users(path: Path) -> Path | None:
    """The part of a path that keeps other users out, if there is one."""
    real = path.resolve()
    for part in reversed([real, *real.parents]):
        if part.exists() and not part.stat().st_mode & (stat.S_IXOTH if part.is_dir() else stat.S_IROTH):
            return part
    return None


class Interpreter(NamedTuple):
    program: str
    version: list[int]
    home: str
    stdlib: str
    dynload: str
    include: str
    library: str

    @classmethod
    def find(cls, program: str | None = None) -> Interpreter:
        """The system's, unless another is named. Never the one that runs this, which jobs may not read."""
        for candidate in [program] if program else filter(os.path.exists, SYSTEM_PYTHONS):
            python = cls(**json.loads(run([candidate, "-ISc", ASK_PYTHON], "cannot inspect Python")))
            if python.version >= [3, 9]:
                python.check()
                return python
        raise SetupError(f"the plugin needs Python 3.9 or later, which {program or '/usr/bin'} does not have")

    def has(self, modules: str) -> bool:
        return subprocess.run([self.program, "-Ic", f"import {modules}"], capture_output=True).returncode == 0

    def check(self) -> None:
        for path in (self.program, self.stdlib, self.library):
            if closed := hidden_from_users(Path(path)):
                raise SetupError(f"jobs could not load {path}, since {closed} is closed to other users")
        if not Path(self.include, "Python.h").exists() or not Path(self.library).is_file():
            raise SetupError(
                f"{self.program} lacks headers or a library; install libpython3-dev or python3-devel"
            )
        if ".so" not in Path(self.library).name:
            raise SetupError(f"{self.program} cannot be embedded: it was built without --enable-shared")


def _release(srun: str) -> str:
    """'24.11', or "" if it does not say. Even `srun -V` needs a slurm.conf, which a build host lacks."""
    with TemporaryDirectory() as folder:
        Path(folder, "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
        said = subprocess.run(["env", f"SLURM_CONF={folder}/slurm.conf", srun, "-V"], capture_output=True)
    return "".join(re.findall(r"slurm\S* (\d+\.\d+)", os.fsdecode(said.stdout))[:1])


class Slurm(NamedTuple):
    version: str  # of the headers
    cflags: str
    library: str  # libslurm, for the commands

    @classmethod
    def find(cls, prefix: Path | None = None) -> Slurm:
        """The one under `prefix`, or else the one whose srun is on PATH."""
        srun = shutil.which("srun", path=prefix / "bin" if prefix else None)
        if prefix and not (prefix / "include/slurm/spank.h").exists():
            raise SetupError(f"there is no include/slurm/spank.h under {prefix}")
        prefix = prefix or (Path(srun).resolve().parent.parent if srun else Path("/usr"))
        cflags = [] if prefix == Path("/usr") else ["-isystem", str(prefix / "include")]
        compiler = f"{os.environ.get('CC', 'cc')} {os.environ.get('CPPFLAGS', '')}".split()
        source = "#include <slurm/spank.h>\n#include <slurm/slurm.h>\n"
        failure = f"a C compiler and Slurm's headers are needed; install gcc, and {HEADERS}"
        macros = run([*compiler, *cflags, "-E", "-dM", "-"], failure, source)
        found = re.search(r"#define SLURM_VERSION_NUMBER 0x(\w\w)(\w\w)(\w\w)", macros)
        if not found:
            raise SetupError("Slurm's headers do not define SLURM_VERSION_NUMBER")
        major, minor, micro = (int(part, 16) for part in found.groups())
        if srun and (release := _release(srun)) not in ("", f"{major}.{minor:02d}"):
            raise SetupError(
                f"the headers are of Slurm {major}.{minor:02d}, but {srun} is {release}; install its own "
                f"({HEADERS}), or give the right Slurm's prefix as SLURM_PREFIX or --slurm-prefix"
            )
        links = [*prefix.glob("lib*/libslurm.so"), *prefix.glob("lib/*-linux-*/libslurm.so")]
        library = str(links[0].resolve()).removesuffix(".0.0") if links else "libslurm.so"
        return cls(f"{major}.{minor:02d}.{micro}", " ".join(cflags), library)
