"""Every subcommand and its arguments. tools/generate.py makes the man page and the completion from them."""

from __future__ import annotations

import argparse
import copy
from typing import Any

from ..option import MOST_PROCS
from . import arguments
from .arguments import names, path, seconds, up_to

VERSION = "0.3.0"

SUPPOSED_SHARDS = 4


class Command:
    """`purpose` is its line in the list of commands. Its own help goes on with `details`."""

    def __init__(self, commands: Any, name: str, purpose: str, details: str = "") -> None:
        description = f"{purpose[0].upper()}{purpose[1:]}. {details}".strip()
        self.parser = commands.add_parser(name, help=purpose, description=description, allow_abbrev=False)

    def one_of(self) -> Command:
        """A group of this command's arguments, which exclude each other."""
        group = copy.copy(self)
        group.parser = self.parser.add_mutually_exclusive_group()
        return group

    def switch(self, flag: str, help: str) -> None:
        self.parser.add_argument(flag, action="store_true", help=help)

    def value(self, usage: str, parse: Any, help: str, default: str | None = None, **more: Any) -> None:
        """`usage` is '--timeout SECONDS'. `parse` is a function, which reads `default` too, or choices."""
        flag, _, metavar = usage.partition(" ")
        more["type" if callable(parse) else "choices"] = parse
        help += f" (default: {default})" if default else ""
        self.parser.add_argument(flag, metavar=metavar or None, default=default, help=help, **more)

    def takes_job(self, help: str = "default: this job") -> None:
        self.value("job JOBID", arguments.job, help, nargs="?")

    def reads_cluster(self, report: bool = True, node: bool = True) -> None:
        self.value("--plugstack FILE", path, "read this instead of the cluster's own")
        if node:
            self.value("--node NAME", str, "this node's name in Slurm, where it cannot be found")
        self.value("--timeout SECONDS", seconds, "how long to wait for the controller, or for NVML", "20")
        if report:
            self.switch("--json", "print JSON instead of a table")

    def tolerates(self) -> None:
        self.value("--tolerance SIZE", arguments.size, "how far a job may pass its budget unreported", "0")

    def builds(self) -> None:
        self.value("--python PROGRAM", str, "the Python to embed (default: the system's)")
        self.value("--slurm-prefix DIR", path, "for a Slurm whose srun is not on PATH")
        self.value("--packages", ("pip", "system"), "fetch the Python packages, or use the system's own")


def _for_setting_up(commands: Any) -> None:
    details = "It keeps the settings that are there. Before it runs a job to find a GPU's size, it says so."
    setup = Command(commands, "setup", "look at the cluster, and print the plugstack line for it", details)
    setup.switch("--write", "put the line in plugstack.conf; without mode=report, that starts enforcing")
    setup.switch("--report", "give the line mode=report, so that it caps nothing")
    setup.switch("--no-jobs", "run no job to find a GPU's size")
    setup.reads_cluster(node=False)

    details = "A fault means that jobs are not capped as the line says. A warning leaves the exit code at 0."
    check = Command(commands, "check", "test the plugin, its settings and this node's GPUs", details)
    kind = check.one_of()
    kind.switch("--health", "for HealthCheckProgram: silent unless an enabled plugin cannot cap")
    kind.switch("--job", "test the driver and view layers in a job within its share, on --node or any other")
    check.value("--gres shard[:TYPE]:N", arguments.shards, "for --job (default: shard:1)")
    check.value("--partition NAMES", names, "for --job (default: one with shards)")
    check.reads_cluster()


def _for_jobs(commands: Any) -> None:
    details = (
        "Inside a step it also tells which layers still hold each framework. For an ended job it is `usage`."
    )
    explain = Command(commands, "explain", "show how a job's cap came about, or why it has none", details)
    explain.takes_job()
    explain.switch("--exports", "print shell lines that give an ssh or editor login the cap")
    explain.reads_cluster()
    explain.parser.set_defaults(
        csv=False, html=None, by="user", prometheus=None, since=0, shards=SUPPOSED_SHARDS
    )

    purpose = "run the command after -- with a job's GPUs and cap, outside its steps"
    details = "It runs on the job's node, and exits with the command's code."
    execute = Command(commands, "exec", purpose, details)
    execute.parser.usage = "shardguard exec [options] [JOBID] -- COMMAND..."
    execute.takes_job()
    execute.reads_cluster(report=False)

    details = "shardguard-login.sh runs it, once that is linked into /etc/profile.d."
    login = Command(commands, "login", "print shell lines that cap an adopted ssh login", details)
    login.reads_cluster(report=False)

    fit = Command(commands, "fit", "tell how many shards to ask for, for a cap of at least SIZE")
    fit.value("size SIZE", arguments.positive_size, "for each process: 10G, 512M")
    fit.value("--procs N", up_to(MOST_PROCS), "processes on the GPU (default: 1)")
    fit.value("--partition NAMES", names, "only these partitions' GPUs")
    fit.reads_cluster(report=False)
    form = fit.one_of()
    form.switch("--json", "print JSON instead of a table")
    form.switch("--flags", "print only the flags for srun, sbatch or salloc")


def _for_monitoring(commands: Any) -> None:
    purpose = "show each job's GPU memory against its budget, on this node"
    status = Command(commands, "status", purpose, "It reads a job's other nodes by a short step in it.")
    shown = status.one_of()
    shown.takes_job("show this job instead, wherever it runs")
    shown.switch("--me", "the same for each of your shard jobs")
    shown.value("--watch SECONDS", seconds, "follow the node (default: every 2 s)", nargs="?", const=2.0)
    status.tolerates()
    status.reads_cluster()

    details = "It reads Slurm's accounting: the note of a shard job, and the samples of any other."
    usage = Command(commands, "usage", "tell what ended jobs used of their GPUs, and what would do", details)
    usage.takes_job("default: a report on all jobs")
    usage.value("--since WHEN", arguments.since, "12h, 4w or 2026-01-31", "30d")
    usage.value("--by", ("user", "account", "partition", "job"), "how to group jobs; job needs --csv", "user")
    usage.value("--prometheus URL", arguments.url, "take the peaks from the series of `shardguard watch`")
    usage.value(
        "--shards N", up_to(1024, least=2), "to suppose for a GPU that has none", str(SUPPOSED_SHARDS)
    )
    usage.value("--plugstack FILE", path, "read this instead of the cluster's own")
    usage.value("--timeout SECONDS", seconds, "how long to wait for each query, which covers a day", "300")
    form = usage.one_of()
    form.switch("--json", "print JSON instead of a table")
    form.switch("--csv", "print CSV instead of a table")
    usage.value("--html FILE", path, "also write the report as a page with plots")
    usage.parser.set_defaults(refuse=usage.parser.error)

    details = "shardguard-watch.service runs it."
    watch = Command(commands, "watch", "publish metrics and report overruns, as a service", details)
    watch.value("--interval SECONDS", seconds, "between polls, at most", "10")
    serve = "serve the metrics here (default: 127.0.0.1:9874, unless there is a --textfile)"
    watch.value("--listen [HOST:]PORT", arguments.address, serve)
    watch.value("--textfile FILE", path, "write the metrics here, for node_exporter")
    watch.value("--cancel-after SECONDS", seconds, "cancel a job that stays over this long (default: never)")
    watch.switch("--admin-comment", "replace a cancelled job's AdminComment with the reason")
    watch.value("--on-event COMMAND", arguments.shell_line, "pipe it each warning and cancellation, as JSON")
    watch.switch("--publish-names", "name users and jobs in metrics, despite PrivateData=jobs")
    watch.switch("--once", "poll once, print the metrics or write the textfile, and exit")
    watch.tolerates()
    watch.reads_cluster(report=False)


def _for_building(commands: Any) -> None:
    details = "It needs no root or GPU, listens on loopback only, and leaves the machine's own Slurm alone."
    Command(commands, "demo", "cap real jobs in a throwaway cluster with a simulated GPU", details).builds()

    sandbox = Command(commands, "sandbox", "open a shell in a throwaway cluster with stand-in GPUs", details)
    sandbox.value("program PROGRAM", str, "after --, what to run instead of a shell", nargs="*")
    sandbox.value("--settings WORDS", str, "those of the plugstack line: 'mode=report quiet=yes'", "")
    each = "one GPU of each node; repeat it for more (default: a100:4:16G, twice)"
    sandbox.value("--gpu TYPE:SHARDS[:SIZE]", arguments.gpu, each, action="append")
    sandbox.switch("--simulate", "simulate the GPUs' driver, with nvidia-smi and take-gpu-memory")
    sandbox.value("--nodes N", up_to(16), "how many nodes", "1")
    sandbox.value("--user USER", str, "under root, whose shell it is (default: nobody)")
    sandbox.value("--auth", ("munge", "slurm"), "AuthType; slurm needs root or user namespaces", "munge")
    sandbox.switch("--configless", "nodes fetch their files from the controller; needs the same")
    sandbox.builds()

    details = "Run it after each upgrade to another Slurm release. For a deb or an rpm, build a new package."
    build = Command(commands, "build", "compile and install the plugin for this machine's Slurm", details)
    build.value("--prefix DIR", path, "default: that of this command's installation, or else /usr/local")
    build.value("--destdir DIR", path, "stage the files under this folder")
    build.builds()

    details = "It refuses while the line enables it or this machine's jobs use it, unless SHARDGUARD_FORCE=1."
    uninstall = Command(commands, "uninstall", "remove what `build` or `make install` installed", details)
    uninstall.value("--prefix DIR", path, "default: that of this command's installation, or else /usr/local")
    uninstall.switch("--dry-run", "only test whether it could be removed")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="shardguard",
        description="Holds Slurm shard jobs to their share of a GPU's memory.",
        epilog="A job opts out with --shardguard=off on srun, sbatch or salloc, unless the site forbids it.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"shardguard {VERSION}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (_for_setting_up, _for_jobs, _for_monitoring, _for_building):
        add(commands)
    return top
