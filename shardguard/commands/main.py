"""The entry point: the arguments of every subcommand, and the way that failures reach the user."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from ..errors import ShardguardError
from . import arguments, usage_arguments
from .exits import FAILED, INTERRUPTED

VERSION = "0.2.0"


def _reads_cluster(command: argparse.ArgumentParser, report: bool = True, node: bool = True) -> None:
    add = command.add_argument
    add("--plugstack", type=arguments.path, metavar="FILE", help="read this instead of the cluster's own")
    if node:
        add("--node", metavar="NAME", help="this node's name in Slurm, where it cannot be found")
    add(
        "--timeout",
        type=arguments.seconds,
        default=20.0,
        metavar="SECONDS",
        help="how long to wait for the controller, or for NVML (default: 20)",
    )
    if report:
        add("--json", action="store_true", help="print JSON instead of a table")


def _builds(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--python", metavar="PROGRAM", help="the Python to embed (default: the system's)")
    add("--slurm-prefix", type=arguments.path, metavar="DIR", help="for a Slurm whose srun is not on PATH")
    add("--packages", choices=("pip", "system"), help="fetch the Python packages, or use the system's own")


def _watch(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    seconds = {"type": arguments.seconds, "metavar": "SECONDS"}
    add("--interval", default=10.0, help="between polls (default: 10)", **seconds)  # type: ignore[arg-type]
    add(
        "--listen",
        type=arguments.address,
        metavar="[HOST:]PORT",
        help="serve the metrics here (default: 127.0.0.1:9874, unless there is a --textfile)",
    )
    add("--textfile", type=arguments.path, metavar="FILE", help="write the metrics here, for node_exporter")
    add(
        "--cancel-after",
        type=arguments.seconds,
        metavar="SECONDS",
        help="cancel a job that has stayed over its budget for this long (default: never)",
    )
    add(
        "--admin-comment", action="store_true", help="write a cancellation's reason to the job's AdminComment"
    )
    add(
        "--on-event",
        type=arguments.shell_line,
        metavar="COMMAND",
        help="give it each warning and cancellation",
    )
    add(
        "--publish-names",
        action="store_true",
        help="name users and jobs in metrics, despite PrivateData=jobs",
    )
    add("--once", action="store_true", help="poll once, print the metrics or write the textfile, and exit")


def _tolerates(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tolerance",
        type=arguments.size,
        default=0,
        metavar="SIZE",
        help="how far a job may pass its budget before it counts as over (default: 0)",
    )


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="shardguard",
        description="Holds Slurm shard jobs to their share of a GPU's memory.",
        epilog="A job opts out with --shardguard=off on srun, sbatch or salloc, unless the site forbids it.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"shardguard {VERSION}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)

    setup = command("setup", "look at the cluster, and print the plugstack line for it")
    setup.add_argument("--write", action="store_true", help="put the line in plugstack.conf")
    setup.add_argument("--no-jobs", action="store_true", help="run no job to find a GPU's size")
    _reads_cluster(setup, node=False)

    check = command("check", "test the plugin, its settings and this node's GPUs")
    check.add_argument(
        "--health", action="store_true", help="test only that an enabled plugin caps; silent if it does"
    )
    add = check.add_argument
    add("--job", action="store_true", help="test the driver and view layers in a job, on --node or any other")
    add("--gres", type=arguments.shards, metavar="shard[:TYPE]:N", help="for --job (default: shard:1)")
    add("--partition", type=arguments.names, metavar="NAMES", help="for --job (default: one with shards)")
    _reads_cluster(check)

    explain = command("explain", "show how a job's cap came about, or why it has none")
    explain.add_argument("job", nargs="?", type=arguments.job, metavar="JOBID", help="default: this job")
    explain.add_argument(
        "--exports", action="store_true", help="print shell lines that give an ssh or editor login the cap"
    )
    _reads_cluster(explain)

    execute = command("exec", "run the command after -- with a job's GPUs and cap, outside its steps")
    execute.usage = "shardguard exec [options] [JOBID] -- COMMAND..."
    execute.add_argument("job", nargs="?", type=arguments.job, metavar="JOBID", help="default: this job")
    _reads_cluster(execute, report=False)

    _reads_cluster(command("login", "print shell lines that cap an adopted ssh login"), report=False)

    fit = command("fit", "tell how many shards to ask for, for a cap of at least SIZE")
    fit.add_argument("size", type=arguments.positive_size, metavar="SIZE", help="for each process: 10G, 512M")
    fit.add_argument("--procs", type=arguments.procs, metavar="N", help="processes on the GPU (default: 1)")
    fit.add_argument("--partition", type=arguments.names, metavar="NAMES", help="only these partitions' GPUs")
    fit.add_argument("--flags", action="store_true", help="print only the flags for srun, sbatch or salloc")
    _reads_cluster(fit)

    status = command("status", "show each job's GPU memory against its budget, on this node")
    status.add_argument(
        "job", nargs="?", type=arguments.job, metavar="JOBID", help="show this job instead, wherever it runs"
    )
    status.add_argument("--me", action="store_true", help="the same for each of your shard jobs")
    status.add_argument(
        "--watch",
        nargs="?",
        const=2.0,
        type=arguments.seconds,
        metavar="SECONDS",
        help="keep it up to date (default: every 2 seconds)",
    )
    _tolerates(status)
    _reads_cluster(status)

    usage_arguments.add_to(command("usage", "tell what ended jobs used of their GPUs, and what would do"))

    watch = command("watch", "publish metrics and report overruns, as a service")
    _watch(watch)
    _tolerates(watch)
    _reads_cluster(watch, report=False)

    _builds(command("demo", "cap real jobs in a throwaway cluster with a simulated GPU"))

    sandbox = command("sandbox", "open a shell in a throwaway cluster with stand-in GPUs")
    add = sandbox.add_argument
    add("program", nargs="*", metavar="PROGRAM", help="after --, what to run instead of a shell")
    add(
        "--settings", default="", metavar="WORDS", help="those of the plugstack line: 'mode=report quiet=yes'"
    )
    add(
        "--gpu",
        action="append",
        type=arguments.gpu,
        metavar="TYPE:SHARDS[:SIZE]",
        help="one GPU of each node; repeat it for more (default: a100:4:16G, twice)",
    )
    add("--simulate", action="store_true", help="simulate the GPUs' driver")
    add("--nodes", type=arguments.nodes, default=1, metavar="N", help="how many nodes (default: 1)")
    add("--user", metavar="NAME", help="under root, whose shell it is (default: nobody)")
    add("--auth", choices=("munge", "slurm"), default="munge", help="Slurm's AuthType (default: munge)")
    add("--configless", action="store_true", help="have the nodes fetch their files from the controller")
    _builds(sandbox)

    build = command("build", "compile and install the plugin for this machine's Slurm")
    add = build.add_argument
    add(
        "--prefix",
        type=arguments.path,
        metavar="DIR",
        help="default: that of the installation that this command belongs to, or else /usr/local",
    )
    add("--destdir", type=arguments.path, metavar="DIR", help="stage the files under this folder")
    _builds(build)
    return top


def _fail(args: argparse.Namespace, message: str) -> int:
    from ..text import plain

    print("shardguard: " + "\n".join(map(plain, message.split("\n"))), file=sys.stderr)
    if getattr(args, "json", False):
        import json

        print(json.dumps({"error": message}))
    return FAILED


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(parser(), sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it tidies up
    try:
        # The health check has a module of its own, which spares it the imports of the tables and of NVML.
        module = "check_health" if getattr(args, "health", False) else args.command
        status: int = importlib.import_module(f".{module}", __package__).run(args)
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
