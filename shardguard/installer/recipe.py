"""Builds shardguard for this machine's Slurm, and installs it under a prefix."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import SetupError
from ..installation import Installation
from . import handover, packages, resources, tree
from .toolchain import Interpreter, Slurm, run

PACKAGE = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = ("spank", "guard", "simulator", "packaging", "acceptance")
# A wheel or an installation has those inside the package, and a checkout beside it.
SOURCES = PACKAGE / "sources" if (PACKAGE / "sources").is_dir() else PACKAGE.parent
PINS = SOURCES / "packaging/requirements.txt"

LAUNCHER = """\
#!{python} -I
import os
import sys

prefix = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
sys.path.insert(0, os.path.join(prefix, "lib/shardguard/python"))
from shardguard.commands.main import main

sys.exit(main())
"""


@dataclass(frozen=True)
class Options:
    prefix: Path
    work: Path  # for intermediate files; a later build reuses them
    destdir: Path | None = None
    python: str | None = None
    slurm_prefix: Path | None = None
    system_packages: bool = False
    strict: bool = False  # warnings are errors


def _write(path: Path, text: str, mode: int = 0o644) -> Path:
    """Leaves a file that is already right untouched, for make's sake."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    path.chmod(mode)
    return path


def _drop_stale_objects(out: Path) -> None:
    """make goes by dates, but new sources can be older than the objects: an sdist has one fixed date."""
    digest = hashlib.sha256()
    for folder in ("spank", "guard"):
        for path in tree.files_in(SOURCES / folder).values():
            digest.update(path.read_bytes())
    stamp = out / f"sources-{digest.hexdigest()}"
    if not stamp.exists():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        stamp.touch()


def _compile(options: Options, python: Interpreter, slurm: Slurm, cffi: Path, out: Path) -> None:
    paths = {
        "LIBRARY_DIR": str(Installation(options.prefix).library),
        "BUILT_FOR_SLURM": slurm.version,  # so that an upgrade of Slurm rebuilds everything
        "PYTHON": python.program,
        "PYTHON_HOME": python.home,
        "PYTHON_STDLIB": python.stdlib,
        "PYTHON_DYNLOAD": python.dynload,
        "LIBSLURM": slurm.library,
    }
    defines = (f"#define {name} {json.dumps(value, ensure_ascii=False)}\n" for name, value in paths.items())
    _write(out / "paths.h", "".join(defines))
    generate = [python.program, "-I", "-B", str(PACKAGE / "installer/generate.py"), str(out), str(PACKAGE)]
    run([*generate, str(cffi)], "cannot generate the bindings")

    library = Path(python.library)
    run_path = "" if python.home == "/usr" else f" -Wl,-rpath,{library.parent}"
    make = ["make", "--silent", "-j2", f"OUT={out}", "WERROR=-Werror" if options.strict else "WERROR="]
    flags = [f"SLURM_CFLAGS={slurm.cflags}", f"PYTHON_CFLAGS=-isystem {python.include}"]
    run(
        [*make, "-C", SOURCES / "spank", *flags, f"PYTHON_LIBS={library}{run_path}"],
        "cannot build the plugin",
    )
    run([*make, "-C", SOURCES / "guard"], "cannot build the driver layer")


def _own_package(options: Options, python: Interpreter, copy: Path) -> None:
    """A copy of this package with byte code for the embedded Python, since jobs cannot write any."""
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("__pycache__", "sources"))
    final = Installation(options.prefix).packages / "shardguard"
    run([python.program, "-I", "-m", "compileall", "-q", "-d", final, copy], "cannot compile the package")
    for name in SOURCE_FOLDERS:  # for `shardguard build` after a Slurm upgrade
        shutil.copytree(SOURCES / name, copy / "sources" / name, ignore=shutil.ignore_patterns("__pycache__"))


def _files(options: Options, own: Path) -> dict[Path, Path]:
    """Builds each file, and gives it by the place where it will be used. The plugin comes last."""
    python, slurm = Interpreter.find(options.python), Slurm.find(options.slurm_prefix)
    out, at = options.work / "objects", Installation(options.prefix)
    _drop_stale_objects(out)
    system = options.system_packages
    cffi = packages.system_cffi(python) if system else packages.fetch(python, PINS, options.work)
    _compile(options, python, slurm, cffi, out)

    files = {} if system else {at.packages / n: p for n, p in tree.files_in(cffi).items()}
    _own_package(options, python, own)
    for name in sorted(tree.files_in(own), key=lambda name: name == handover.ENTRY):
        files[at.packages / "shardguard" / name] = own / name
    files.update(resources.render(own / "sources", at, options.work / "resources"))
    built_for = {"slurm": slurm.version, "libslurm": slurm.library, "python": python.program}
    built_for.update(
        libpython=python.library, stdlib=python.stdlib, slurm_prefix=str(options.slurm_prefix or "")
    )
    files[at.manifest] = _write(out / "build.json", json.dumps(built_for, indent=2) + "\n")
    files[at.command] = _write(out / "shardguard", LAUNCHER.format(python=python.program), 0o755)
    files[at.conf] = _write(out / at.conf.name, at.plugstack_line() + "\n")
    compiled = (at.bindings, at.guard, at.warm_policy, at.policy, at.plugin)
    files.update({path: out / path.name for path in compiled})
    return files


def _check_path(name: str, path: Path) -> None:
    """These end up in makefiles, shell scripts, search paths and plugstack.conf."""
    if not path.is_absolute() or re.search(r"[\s:#$,%;=\"'`\\()\[\]{}&|<>*?!]", str(path)):
        raise SetupError(f"the {name} must be an absolute path without spaces or punctuation, not {path}")


def _own_folders(installation: Installation) -> list[Path]:
    """Those that hold nothing but what the recipe put there."""
    return [installation.library, *(installation.prefix / name for name in resources.FOLDERS)]


def _failure(action: str, error: OSError) -> SetupError:
    denied = isinstance(error, PermissionError) and os.geteuid()
    advice = "; run this as root, or choose another prefix" if denied else ""
    return SetupError(f"cannot {action}: {error}{advice}")


def install(options: Options) -> Installation:
    """Gives the installation as it lies under `destdir`."""
    _check_path("prefix", options.prefix)
    _check_path("build folder", options.work)

    def staged(path: Path) -> Path:
        return Path(f"{options.destdir or ''}{path}")

    try:
        options.work.mkdir(parents=True, exist_ok=True)
        with open(options.work / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            installation, own = Installation(staged(options.prefix)), options.work / "package"
            files = {staged(target): source for target, source in _files(options, own).items()}
            with handover.diverted(installation.packages / "shardguard", own):
                for target, source in files.items():
                    tree.place(source, target)
            for folder in _own_folders(installation):
                tree.prune(folder, set(files))
    except OSError as error:
        raise _failure("install", error) from None
    return installation


def uninstall(installation: Installation) -> bool:
    """Whether there was anything to remove. The plugin goes first, so that no job starts on half of it."""
    files = [installation.plugin, installation.command, installation.conf]
    files += [installation.prefix / name for name in resources.FILES]
    found = [path for path in (*files, *_own_folders(installation)) if os.path.lexists(path)]
    try:
        for path in found:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
        for folder in (installation.conf.parent, installation.plugin.parent):
            if found and folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
    except OSError as error:
        raise _failure("uninstall", error) from None
    return bool(found)
