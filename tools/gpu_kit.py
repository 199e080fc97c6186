"""`make gpu-kit`: packs tests/hardware for an offline machine that has no Slurm. gpu_kit.py ARCHIVE

Beside the checkout go this Debian or Ubuntu machine's own Slurm, munge, make and Python, under usr/. Each of
their programs finds its libraries by a relative path, so that jobs need no LD_LIBRARY_PATH. glibc stays
behind, since NVIDIA's driver needs the other machine's.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[1]
PYTHON = f"python{sysconfig.get_python_version()}"
MULTIARCH = sysconfig.get_config_var("MULTIARCH")
LIBRARIES = Path("/usr/lib", MULTIARCH)
CLIENTS = "srun sbatch salloc sattach scancel scontrol sinfo squeue sacct sdiag make"
DAEMONS = "munged slurmctld slurmstepd"
PACKAGES = ("pytest", "cffi", "nvidia-ml-py", "prometheus-client", "rich")
LEFT_OUT = shutil.ignore_patterns("__pycache__", "test", "config-3*", "sitecustomize.py", "*_lua.so")
MOST_BYTES = 60_000_000

# slurmd has the path of slurmstepd compiled in.
SLURMD = """\
#!/bin/sh
exec "${0%/*}/../libexec/slurmd" -d "${0%/*}/slurmstepd" "$@"
"""
# The installer asks sysconfig where these are.
RELOCATION = f"""
import sys
build_time_vars.update(
    LIBDIR=sys.base_prefix + "/lib",
    DESTSHARED=sys.base_prefix + "/lib/{PYTHON}/lib-dynload",
    INCLUDEPY=sys.base_prefix + "/include/{PYTHON}",
)
"""


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True, cwd=CHECKOUT)


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def add_slurm(usr: Path) -> None:
    for folder, names in (("bin", CLIENTS), ("sbin", DAEMONS)):
        for name in names.split():
            copy(Path("/usr", folder, name), usr / folder / name)
    copy(Path("/usr/sbin/slurmd"), usr / "libexec/slurmd")
    (usr / "sbin/slurmd").write_text(SLURMD)
    (usr / "sbin/slurmd").chmod(0o755)
    shutil.copytree(LIBRARIES / "slurm-wlm", usr / "lib/slurm-wlm", ignore=LEFT_OUT)
    shutil.copytree("/usr/include/slurm", usr / "include/slurm")
    library = (LIBRARIES / "libslurm.so").resolve()
    soname = library.name.removesuffix(".0.0")
    copy(library, usr / "lib" / soname)
    (usr / "lib/libslurm.so").symlink_to(soname)


def distributions(name: str) -> Iterator[importlib.metadata.Distribution]:
    """That package of the virtual environment, and what it requires."""
    yield (found := importlib.metadata.distribution(name))
    for needed in map(Requirement, found.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            yield from distributions(needed.name)


def add_python(usr: Path) -> None:
    copy(Path("/usr/bin", PYTHON), usr / "bin" / PYTHON)
    copy(LIBRARIES / (soname := sysconfig.get_config_var("INSTSONAME")), usr / "lib" / soname)
    shutil.copytree(f"/usr/lib/{PYTHON}", usr / "lib" / PYTHON, ignore=LEFT_OUT)
    shutil.copytree(f"/usr/include/{PYTHON}", usr / "include" / PYTHON)
    copy(Path("/usr/include", MULTIARCH, PYTHON, "pyconfig.h"), usr / "include" / PYTHON / "pyconfig.h")
    for path in (usr / "lib" / PYTHON).glob("_sysconfigdata*.py"):
        path.write_text(path.read_text() + RELOCATION)
    for package in (found for name in PACKAGES for found in distributions(name)):
        for file in package.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                copy(file.locate(), usr / "lib/python3/dist-packages" / file)


def is_elf(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def add_libraries(usr: Path) -> None:
    glibc = {Path(line).name for line in output("dpkg-query", "--listfiles", "libc6").splitlines()}
    needed = re.findall(r"(\S+) => (/\S+)", output("ldd", *filter(is_elf, usr.rglob("*"))))
    for name, path in set(needed):
        if name not in glibc and not (usr / "lib/slurm-wlm" / name).exists():
            copy(Path(path), usr / "lib" / name)
    for path in filter(is_elf, usr.rglob("*")):
        origin = f"$ORIGIN/{os.path.relpath(usr / 'lib', path.parent)}"
        output("patchelf", "--set-rpath", f"{origin}:{origin}/slurm-wlm", path)


def add_checkout(kit: Path) -> None:
    for name in output("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (CHECKOUT / name).is_file():
            copy(CHECKOUT / name, kit / "source" / name)
    copy(CHECKOUT / "tools/gpu-kit-run.sh", kit / "run")
    (kit / "usr/bin/kit-python").symlink_to(PYTHON)


def public(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(archive: Path) -> None:
    if sys.base_prefix != "/usr" or not (LIBRARIES / "slurm-wlm").is_dir():
        sys.exit("shardguard: the kit is made of the Slurm and Python packages of Debian or Ubuntu")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder)
        for add in (add_slurm, add_python, add_libraries):
            add(kit / "usr")
        add_checkout(kit)
        with tarfile.open(archive, "w:gz", compresslevel=3) as tar:
            tar.add(kit, "gpu-kit", filter=public)
    if (size := archive.stat().st_size) > MOST_BYTES:
        archive.unlink()
        sys.exit(f"shardguard: the kit would have {size / 1e6:.0f} MB; are there large untracked files?")
    glibc = os.confstr("CS_GNU_LIBC_VERSION")
    print(f"{archive} has {size / 1e6:.0f} MB. On an idle GPU node with {glibc} or later:")
    print(f"    tar xf {archive.name} && gpu-kit/run")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
