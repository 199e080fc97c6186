"""Builds shardguard for this machine's Slurm, and installs it under a prefix."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import SetupError
from ..installation import Installation
from ..slurm.library import built_for
from . import packages, resources, tree
from .toolchain import Interpreter, Slurm, run
from .use import require_unused

PACKAGE = Path(__file__).resolve().parent.parent
SOURCE_FOLDERS = ("spank", "guard", "simulator", "packaging", "acceptance")
# A wheel or an installation has those inside the package, and a checkout beside it.
SOURCES = PACKAGE / "sources" if (PACKAGE / "sources").is_dir() else PACKAGE.parent

LAUNCHER = """\
#!{python} -I
import os
import sys

prefix = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
sys.path.insert(0, os.path.join(prefix, "lib/shardguard/python"))
from shardguard.commands.main import main

sys.exit(main())
"""


class Options(NamedTuple):
    prefix: Path
    destdir: Path | None
    python: str | None
    slurm_prefix: Path | None
    packages: str | None  # "system", or else pip's
    strict: bool = False  # a compiler's warning is an error


def _compile(options: Options, python: Interpreter, slurm: Slurm, cffi: Path, out: Path) -> None:
    paths = {
        "LIBRARY_DIR": str(Installation(options.prefix).library),
        "PYTHON": python.program,
        "PYTHON_HOME": python.home,
        "PYTHON_STDLIB": python.stdlib,
        "PYTHON_DYNLOAD": python.dynload,
        "LIBSLURM": slurm.library,
    }
    defines = (f"#define {name} {json.dumps(value, ensure_ascii=False)}\n" for name, value in paths.items())
    tree.write(out / "paths.h", "".join(defines))
    generate = [python.program, "-I", "-B", str(PACKAGE / "installer/generate.py"), str(out), str(PACKAGE)]
    run([*generate, str(cffi)], "cannot generate the bindings")

    library = Path(python.library)
    run_path = "" if python.home == "/usr" else f" -Wl,-rpath,{library.parent}"
    make = ["make", "--silent", "-j2", f"OUT={out}", "WERROR=-Werror" if options.strict else "WERROR="]
    flags = [f"PYTHON_CFLAGS=-isystem {python.include}", f"PYTHON_LIBS={library}{run_path}"]
    run([*make, "-C", SOURCES / "spank", f"SLURM_CFLAGS={slurm.cflags}", *flags], "cannot build the plugin")
    run([*make, "-C", SOURCES / "guard"], "cannot build the driver layer")


def _build(options: Options, work: Path) -> Installation:
    """Makes every file anew, and lays them out in `work` as they will lie under the prefix."""
    python, slurm = Interpreter.find(options.python), Slurm.find(options.slurm_prefix)
    at, stage, out = Installation(options.prefix), Installation(work / "stage"), work / "objects"
    for folder in (stage.prefix, out):
        shutil.rmtree(folder, ignore_errors=True)
    if options.packages != "system":
        shutil.copytree(packages.fetch(python, SOURCES / "packaging/requirements.txt", work), stage.packages)
    elif not python.has("cffi"):
        raise SetupError(f"{python.program} lacks cffi; install python3-cffi")
    _compile(options, python, slurm, stage.packages, out)

    own, final = stage.packages / "shardguard", at.packages / "shardguard"
    shutil.copytree(PACKAGE, own, ignore=shutil.ignore_patterns("__pycache__", "sources"))
    # Jobs cannot write byte code.
    run([python.program, "-I", "-m", "compileall", "-q", "-d", final, own], "cannot compile the package")
    for name in SOURCE_FOLDERS:  # for `shardguard build` after a Slurm upgrade
        shutil.copytree(SOURCES / name, own / "sources" / name, ignore=shutil.ignore_patterns("__pycache__"))
    resources.render(own / "sources", at.prefix, stage.prefix)
    facts = {"slurm": slurm.version, "libslurm": slurm.library, "python": python.program}
    facts.update(libpython=python.library, stdlib=python.stdlib, slurm_prefix=str(options.slurm_prefix or ""))
    tree.write(stage.manifest, json.dumps(facts, indent=2) + "\n")
    tree.write(stage.command, LAUNCHER.format(python=python.program))
    tree.write(stage.conf, at.plugstack_line() + "\n")
    for path in (*stage.loaded, stage.plugin):
        tree.place(out / path.name, path)
    return stage


def _own_paths(installation: Installation) -> list[Path]:
    """Each is a file, or a folder with nothing else in it. The plugin is first."""
    rest = [installation.prefix / name for name in resources.ORIGINS]
    return [installation.plugin, installation.command, installation.conf, installation.library, *rest]


@contextlib.contextmanager
def _changing_files(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        denied = isinstance(error, PermissionError) and os.geteuid()
        advice = "; run this as root, or choose another prefix" if denied else ""
        raise SetupError(f"cannot {action}: {error}{advice}") from None


def install(options: Options, work: Path) -> str:
    """Tells what it did."""
    # These end up in makefiles, shell scripts, search paths and plugstack.conf.
    for name, path in (("prefix", options.prefix), ("build folder", work)):
        if not path.is_absolute() or re.search(r"[\s:#$,%;=\"'`\\()\[\]{}&|<>*?!]", str(path)):
            raise SetupError(f"the {name} must be an absolute path without spaces or punctuation, not {path}")
    installed = Installation(Path(f"{options.destdir or ''}{options.prefix}"))
    with _changing_files("install"):
        work.mkdir(parents=True, exist_ok=True)
        with open(work / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            tree.replace(installed, _build(options, work), _own_paths(installed))
    where = f"Installed under {installed.prefix}, for Slurm {built_for(installed)['slurm']}"
    return f"{where}. This line in plugstack.conf enables it:\n    {installed.conf.read_text().strip()}"


def uninstall(installation: Installation) -> str:
    """Tells what it did. The plugin goes first, so that no job starts on half of it."""
    if installation.simulator.exists():
        raise SetupError(f"a deb or an rpm installed this under {installation.prefix}; remove that package")
    require_unused(installation)
    found = [path for path in _own_paths(installation) if os.path.lexists(path)]
    with _changing_files("uninstall"):
        for path in found:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)  # it may have gone with its folder
        for folder in (installation.conf.parent, installation.plugin.parent):
            if found and folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                folder.rmdir()
    return f"{'Removed from' if found else 'Nothing is installed under'} {installation.prefix}."
