"""Builds shardguard for this machine's Slurm, and installs it under a prefix."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..errors import SetupError
from ..installation import Installation
from ..slurm.library import built_for
from . import handover, packages, resources, tree
from .toolchain import Interpreter, Slurm, run
from .use import require_unused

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
    destdir: Path | None
    python: str | None
    slurm_prefix: Path | None
    packages: str | None  # "system", or else pip's


def _compile(
    at: Installation, python: Interpreter, slurm: Slurm, cffi: Path, out: Path, strict: bool
) -> None:
    paths = {
        "LIBRARY_DIR": str(at.library),
        "PYTHON": python.program,
        "PYTHON_HOME": python.home,
        "PYTHON_STDLIB": python.stdlib,
        "PYTHON_DYNLOAD": python.dynload,
        "LIBSLURM": slurm.library,
    }
    defines = (f"#define {name} {json.dumps(value, ensure_ascii=False)}\n" for name, value in paths.items())
    tree.write(out / "paths.h", os.fsencode("".join(defines)))
    generate = [python.program, "-I", "-B", str(PACKAGE / "installer/generate.py"), str(out), str(PACKAGE)]
    run([*generate, str(cffi)], "cannot generate the bindings")

    library = Path(python.library)
    run_path = "" if python.home == "/usr" else f" -Wl,-rpath,{library.parent}"
    make = ["make", "--silent", "-j2", f"OUT={out}", "WERROR=-Werror" if strict else "WERROR="]
    flags = [f"PYTHON_CFLAGS=-isystem {python.include}", f"PYTHON_LIBS={library}{run_path}"]
    run([*make, "-C", SOURCES / "spank", f"SLURM_CFLAGS={slurm.cflags}", *flags], "cannot build the plugin")
    run([*make, "-C", SOURCES / "guard"], "cannot build the driver layer")


def _build(options: Options, work: Path, strict: bool) -> Installation:
    """Makes every file anew, and lays them out in `work` as they will lie under the prefix."""
    python, slurm = Interpreter.find(options.python), Slurm.find(options.slurm_prefix)
    at, stage, out = Installation(options.prefix), Installation(work / "stage"), work / "objects"
    for folder in (stage.prefix, out):
        shutil.rmtree(folder, ignore_errors=True)
    if options.packages == "system":
        cffi = packages.system_cffi(python)
    else:
        cffi = shutil.copytree(packages.fetch(python, PINS, work), stage.packages)
    _compile(at, python, slurm, cffi, out, strict)

    own, final = stage.packages / "shardguard", at.packages / "shardguard"
    shutil.copytree(PACKAGE, own, ignore=shutil.ignore_patterns("__pycache__", "sources"))
    # Jobs cannot write byte code.
    run([python.program, "-I", "-m", "compileall", "-q", "-d", final, own], "cannot compile the package")
    for name in SOURCE_FOLDERS:  # for `shardguard build` after a Slurm upgrade
        shutil.copytree(SOURCES / name, own / "sources" / name, ignore=shutil.ignore_patterns("__pycache__"))
    resources.render(own / "sources", at.prefix, stage.prefix)
    facts = {"slurm": slurm.version, "libslurm": slurm.library, "python": python.program}
    facts.update(libpython=python.library, stdlib=python.stdlib, slurm_prefix=str(options.slurm_prefix or ""))
    tree.write(stage.manifest, os.fsencode(json.dumps(facts, indent=2) + "\n"))
    tree.write(stage.command, os.fsencode(LAUNCHER.format(python=python.program)))
    tree.write(stage.conf, os.fsencode(at.plugstack_line() + "\n"))
    for path in (*stage.loaded, stage.plugin):
        tree.place(out / path.name, path)
    return stage


def _put_in_place(stage: Installation, installation: Installation) -> None:
    """What loads other files comes after them, so the plugin is last."""
    own = stage.packages / "shardguard"
    last = [own / handover.ENTRY, stage.manifest, stage.command, *stage.loaded, stage.plugin]
    sources = [path for path in tree.files_in(stage.prefix).values() if path not in last] + last
    files = {installation.prefix / path.relative_to(stage.prefix): path for path in sources}
    with handover.diverted(installation.packages / "shardguard", own):
        for target, source in files.items():
            tree.place(source, target)
    for folder in _own_folders(installation):
        tree.prune(folder, set(files))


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


def install(options: Options, work: Path, strict: bool = False) -> Installation:
    """Gives the installation as it lies under `destdir`. With `strict`, a compiler's warning is an error."""
    _check_path("prefix", options.prefix)
    _check_path("build folder", work)
    installation = Installation(Path(f"{options.destdir or ''}{options.prefix}"))
    try:
        work.mkdir(parents=True, exist_ok=True)
        with open(work / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _put_in_place(_build(options, work, strict), installation)
    except OSError as error:
        raise _failure("install", error) from None
    return installation


def summary(installed: Installation) -> str:
    where = f"Installed under {installed.prefix}, for Slurm {built_for(installed)['slurm']}"
    return f"{where}. This line in plugstack.conf enables it:\n    {installed.conf.read_text().strip()}"


def uninstall(installation: Installation) -> str:
    """Tells what it did. The plugin goes first, so that no job starts on half of it."""
    if installation.simulator.exists():
        raise SetupError(f"a deb or an rpm installed this under {installation.prefix}; remove that package")
    require_unused(installation)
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
    return f"{'Removed from' if found else 'Nothing is installed under'} {installation.prefix}."
