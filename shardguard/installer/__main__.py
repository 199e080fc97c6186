"""`make install` and `make uninstall` run this, from a checkout where nothing is installed yet."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..errors import ShardguardError
from ..installation import Installation
from .recipe import Options, install, uninstall


def _path(text: str) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(text))) if text else None


def _uninstall(prefix: Path) -> None:
    if uninstall(Installation(prefix)):
        print(f"Removed from {prefix}. Remove its line from plugstack.conf, if that is still there.")
    else:
        print(f"Nothing is installed under {prefix}.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make install")
    for name in ("--prefix", "--work", "--destdir", "--slurm-prefix"):
        parser.add_argument(name, type=_path)
    parser.add_argument("--python")
    parser.add_argument("--packages", choices=("pip", "system"), default="pip")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--uninstall", action="store_true")
    given = vars(parser.parse_args())
    removing = given.pop("uninstall")
    if not given["prefix"] or not (given["work"] or removing):
        parser.error("PREFIX and BUILD cannot be empty")
    try:
        if removing:
            _uninstall(Path(f"{given['destdir'] or ''}{given['prefix']}"))
            return 0
        installed = install(Options(system_packages=given.pop("packages") == "system", **given))
    except ShardguardError as error:
        print(f"shardguard: {error}", file=sys.stderr)
        return 1
    print(f"Installed under {installed.prefix}. This line in plugstack.conf enables it:")
    print("    " + installed.conf.read_text().strip())
    return 0


if __name__ == "__main__":
    sys.exit(main())
