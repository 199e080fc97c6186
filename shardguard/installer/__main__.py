"""The Makefile runs this, from a checkout where nothing is installed yet."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..errors import SetupError, ShardguardError
from ..installation import Installation
from ..settings import Settings
from .recipe import Options, install, uninstall
from .toolchain import Slurm


def _path(text: str) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(text))) if text else None


def _do(args: argparse.Namespace) -> None:
    if args.action == "slurm-release":
        print(Slurm.find(args.slurm_prefix).version.rpartition(".")[0])
    elif args.action == "check-settings":  # the words of a plugstack line
        Settings(sys.stdin.read().split())
    elif not args.prefix or not args.work:
        raise SetupError("PREFIX and BUILD cannot be empty")
    elif args.action == "install":
        options = Options(
            args.prefix, args.destdir, args.python, args.slurm_prefix, args.packages, args.strict
        )
        print(install(options, args.work))
    else:
        print(uninstall(Installation(Path(f"{args.destdir or ''}{args.prefix}"))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="make")
    parser.add_argument("action", choices=("install", "uninstall", "slurm-release", "check-settings"))
    for name in ("--prefix", "--work", "--destdir", "--slurm-prefix"):
        parser.add_argument(name, type=_path)
    parser.add_argument("--python")
    parser.add_argument("--packages", choices=("pip", "system"))
    parser.add_argument("--strict", action="store_true")
    try:
        _do(parser.parse_args())
    except ShardguardError as error:
        sys.exit(f"shardguard: {error}")
