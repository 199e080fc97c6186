"""`shardguard build`, and the installation that a sandbox runs on."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import SetupError
from ..installation import Installation
from ..installer import recipe, toolchain
from ..sandbox.cluster import temporary_root
from ..slurm.library import built_for
from .exits import OK

DEFAULT = Installation(Path("/usr/local"))


def own_installation() -> Installation | None:
    """The one that this code is part of. A pip-installed package or a checkout is part of none."""
    above = recipe.PACKAGE.parents
    installation = Installation(above[min(3, len(above) - 1)])
    return installation if installation.packages == above[0] and installation.manifest.exists() else None


def _install(args: argparse.Namespace, prefix: Path, destdir: Path | None = None) -> str:
    options = recipe.Options(prefix, destdir, args.python, args.slurm_prefix, args.packages)
    with TemporaryDirectory(prefix="shardguard-build-", dir=temporary_root()) as work:
        return recipe.install(options, Path(work))


@contextlib.contextmanager
def for_sandbox(args: argparse.Namespace, modules: str) -> Iterator[Installation]:
    """This command's own installation, or else a temporary one whose Python has these `modules`."""
    own = own_installation()
    chosen = args.python or args.slurm_prefix or args.packages
    if own and not chosen and not toolchain.hidden_from_users(own.library):
        yield own
        return
    print("Building the plugin for this machine's Slurm, in a temporary folder...", file=sys.stderr)
    if not args.packages and toolchain.Interpreter.find(args.python).has(modules):
        args.packages = "system"
    with TemporaryDirectory(prefix="shardguard-prefix-", dir=temporary_root()) as prefix:
        os.chmod(prefix, 0o755)
        _install(args, Path(prefix))
        yield Installation(Path(prefix))


def target(args: argparse.Namespace) -> Installation:
    return Installation(args.prefix) if args.prefix else own_installation() or DEFAULT


def run(args: argparse.Namespace) -> int:
    installation = target(args)
    with contextlib.suppress(SetupError):  # a rebuild keeps the choices of the build that it replaces
        before = built_for(installation)
        if not args.python and os.path.exists(before["python"]):
            args.python = before["python"]
        if not args.slurm_prefix and before["slurm_prefix"]:
            args.slurm_prefix = Path(before["slurm_prefix"])
        if not args.packages and not any(installation.packages.glob("_cffi_backend*")):
            args.packages = "system"
    print(_install(args, installation.prefix, args.destdir))
    return OK
