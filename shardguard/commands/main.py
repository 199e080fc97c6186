"""The entry point, and the way that failures reach the user."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ..errors import ShardguardError
from ..text import plain
from . import arguments
from .exits import FAILED, INTERRUPTED, exit_on
from .parser import parser


def _fail(args: argparse.Namespace, message: str) -> int:
    print("shardguard: " + "\n".join(map(plain, message.split("\n"))), file=sys.stderr)
    if getattr(args, "json", False):
        import json

        print(json.dumps({"error": message}))
    return FAILED


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(parser(), sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    exit_on(signal.SIGTERM, 128 + signal.SIGTERM)
    try:
        status: int = importlib.import_module(f".{args.command}", __package__).run(args)
        sys.stdout.flush()
        return status
    except ShardguardError as error:
        return _fail(args, str(error))
    except ModuleNotFoundError as error:
        advice = "install it, or rebuild with `shardguard build --packages pip`"
        return _fail(args, f"{sys.executable} lacks the Python package {error.name}; {advice}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(args, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return INTERRUPTED
