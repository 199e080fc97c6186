"""`shardguard uninstall`."""

import argparse

from ..installer import recipe, use
from . import build
from .exits import OK


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        use.require_unused(build.target(args))
    else:
        print(recipe.uninstall(build.target(args)))
    return OK
