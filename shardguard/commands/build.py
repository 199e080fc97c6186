"""`shardguard build`, and the installation that a sandbox runs on."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import SetupError
from ..installation import Installation
from ..installer import recipe, toolchain
from ..sandbox.cluster import public_folder
from .exits import OK

DEFAULT_PREFIX = Path("/usr/local")


def own_installation() -> Installation | None:
    """The one that this code is part of. A pip-installed package or a checkout is part of none."""
    above = recipe.PACKAGE.parents
    installation = Installation(above[min(3, len(above) - 1)])
    return installation if installation.packages == above[0] and installation.manifest.exists() else None


def _as_before(installation: Installation, args: argparse.Namespace) -> None:
    """A rebuild keeps the choices of the build that it replaces."""
    try:
        before = json.loads(installation.manifest.read_text())
        python, slurm_prefix = before["python"], before.get("slurm_prefix")
    except (OSError, ValueError, LookupError, TypeError):
        return
    if not args.python and os.path.exists(python):
        args.python = python
    if not args.slurm_prefix and slurm_prefix:
        args.slurm_prefix = Path(slurm_prefix)
    if not args.packages and not any(installation.packages.glob("_cffi_backend*")):
        args.packages = "system"


def _install(args: argparse.Namespace, prefix: Path, destdir: Path | None = None) -> Installation:
    work = public_folder("shardguard-build-")
    try:
        options = recipe.Options(
            prefix, work, destdir, args.python, args.slurm_prefix, system_packages=args.packages == "system"
        )
        return recipe.install(options)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _system_has(python: str | None, modules: str) -> bool:
    program = toolchain.Interpreter.find(python).program
    try:
        toolchain.run([program, "-I", "-c", f"import {modules}"], "missing")
    except SetupError:
        return False
    return True


@contextlib.contextmanager
def for_sandbox(args: argparse.Namespace, modules: str) -> Iterator[Installation]:
    """This command's own installation, or else a temporary one whose Python has these `modules`."""
    own = own_installation()
    chosen = args.python or args.slurm_prefix or args.packages
    if own and not chosen and not toolchain.hidden_from_users(own.library):
        yield own
        return
    print("Building the plugin for this machine's Slurm, in a temporary folder...", file=sys.stderr)
    if not args.packages and _system_has(args.python, modules):
        args.packages = "system"
    prefix = public_folder("shardguard-prefix-")
    try:
        yield _install(args, prefix)
    finally:
        shutil.rmtree(prefix, ignore_errors=True)


def run(args: argparse.Namespace) -> int:
    own = own_installation()
    prefix = args.prefix or (own.prefix if own else DEFAULT_PREFIX)
    _as_before(Installation(prefix), args)
    installed = _install(args, prefix, args.destdir)
    release = json.loads(installed.manifest.read_text())["slurm"]
    print(f"Installed under {installed.prefix}, for Slurm {release}. This line in plugstack.conf enables it:")
    print("    " + installed.conf.read_text().strip())
    return OK
