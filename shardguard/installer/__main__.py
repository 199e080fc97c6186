"""The Makefile runs this, from a checkout where nothing is installed yet."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..errors import ShardguardError
from ..installation import Installation
from ..settings import Settings
from .recipe import Options, install, uninstall
from .toolchain import Slurm


def _path(text: str) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(text))) if text else None


def _install(args: argparse.Namespace) -> None:
    system = args.packages == "system"
    options = Options(
        args.prefix, args.work, args.destdir, args.python, args.slurm_prefix, system, args.strict
    )
    installed = install(options)
    print(f"Installed under {installed.prefix}. This line in plugstack.conf enables it:")
    print("    " + installed.conf.read_text().strip())


def _uninstall(args: argparse.Namespace) -> None:
    prefix = Path(f"{args.destdir or ''}{args.prefix}")
    if uninstall(Installation(prefix)):
        print(f"Removed from {prefix}. Remove its line from plugstack.conf, if that is still there.")
    else:
        print(f"Nothing is installed under {prefix}.")


def _slurm_release(args: argparse.Namespace) -> None:
    print(Slurm.find(args.slurm_prefix).version.rpartition(".")[0])


def _check_settings(args: argparse.Namespace) -> None:
    """The words of a plugstack line, on standard input."""
    Settings(sys.stdin.read().split())


def main() -> int:
    parser = argparse.ArgumentParser(prog="make install")
    for name in ("--prefix", "--work", "--destdir", "--slurm-prefix"):
        parser.add_argument(name, type=_path)
    parser.add_argument("--python")
    parser.add_argument("--packages", choices=("pip", "system"), default="pip")
    parser.add_argument("--strict", action="store_true")
    actions = {
        "--uninstall": _uninstall,
        "--slurm-release": _slurm_release,
        "--check-settings": _check_settings,
    }
    for name, action in actions.items():
        parser.add_argument(name, dest="action", action="store_const", const=action, default=_install)
    args = parser.parse_args()
    if (args.action is not _slurm_release and not args.prefix) or (args.action is _install and not args.work):
        parser.error("PREFIX and BUILD cannot be empty")
    try:
        args.action(args)
    except ShardguardError as error:
        print(f"shardguard: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
