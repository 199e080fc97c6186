"""`shardguard check --job`: submits the probe, and collects its findings."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import subprocess
import sys

from ..errors import SetupError, ShareError, SlurmError
from ..option import TWIN
from ..settings import NEEDED_LAYER, WITHOUT_LIBRARY
from ..slurm import command, gres, library, listing
from ..slurm.site import Site
from ..text import plain
from . import job, probe
from .findings import FAULT, FINE, Finding, Findings

QUEUED = re.compile(r"srun: job (\d+) queued")
ONE_TASK = ("--nodes=1", "--ntasks=1", "--chdir=/")


def _say(line: str) -> None:
    print(plain(f"shardguard: {line}"), file=sys.stderr, flush=True)


def _flags(args: argparse.Namespace) -> list[str]:
    """Without --partition: those that have such shards, or the default one if it is such."""
    nodes, default = listing.nodes_and_default(args.timeout)
    request = args.gres or "shard:1"
    wanted = request.partition(":")[2].rpartition(":")[0].lower()
    offered = {
        partition
        for node in nodes
        for gpu in gres.node_devices(node.gres)
        if gpu.shards and args.node in (None, node.name) and wanted in ("", gpu.type.lower())
        for partition in node.partitions
    }
    if not offered:
        which = (f" of the type {wanted}" if wanted else "") + (f" on {args.node}" if args.node else "")
        raise ShareError(f"Slurm lists no shards{which}; `sinfo -N -o '%N %G'` shows what it has")
    partitions = args.partition or ([default] if default in offered else sorted(offered))
    flags = [f"--gres={request}", f"--partition={','.join(partitions)}", "--time=2"]
    return [*flags, f"--nodelist={args.node}"] if args.node else flags


def _run(site: Site, flags: list[str], findings: Findings) -> str:
    """Adds the probe's findings, and gives the last of what else srun and the job have printed."""
    installation = site.installation()
    python = library.built_for(installation)["python"]
    program = [*job.command(python, installation.packages, "probe"), str(site.timeout)]
    said = []
    _say(f"running a job to test the layers: srun {shlex.join(flags)}")
    # `on` replaces the caller's opt-out and mode=report. The variable works where srun lacks the plugin.
    env = {**command.outside_job(*command.FOR_NEW_JOB), TWIN: "on,quiet"}
    name = f"shardguard-check-{os.urandom(3).hex()}"  # srun tells the id only of a job that has to wait
    with subprocess.Popen(
        [command.program("srun") or "srun", f"--job-name={name}", *ONE_TASK, *flags, *program],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="surrogateescape",
        env=env,
    ) as srun:
        try:
            for line in srun.stdout or ():
                if probe.MARK in line:
                    findings.append(Finding(*json.loads(line.partition(probe.MARK)[2])))
                elif queued := QUEUED.match(line):
                    _say(f"job {queued[1]} is waiting in the queue; Ctrl-C cancels it")
                elif line.strip():
                    said.append(line.strip()[:200])
        except BaseException:  # leave no job behind, queued or running
            srun.kill()
            with contextlib.suppress(SlurmError):
                command.run(site.timeout, "scancel", f"--name={name}", f"--user={os.getuid()}", env=env)
            raise
    return "; ".join(said[-3:])


def _line_without(site: Site, broken: set[str]) -> str:
    line = site.line()
    layers = [name for name in site.settings().layers if not broken & {name, NEEDED_LAYER.get(name)}]
    words = [word.strip() for word in line.words if not word.startswith("layers=")]
    words.insert(0, "layers=" + ",".join(layers or WITHOUT_LIBRARY))
    return " ".join(("required" if line.required else "optional", line.plugin, *words))


def examine(args: argparse.Namespace, findings: Findings) -> None:
    site = Site(None, args.timeout)
    settings, where = site.settings(), site.line().where
    if "driver" not in settings.layers:
        raise SetupError(f"{where} does not have the driver layer, which is what this tests")
    said = _run(site, _flags(args), findings)
    levels = {found.topic: found.level for found in findings}
    outcomes = {(layer, levels.get(topic)) for topic, (layer, _) in probe.CHECKS.items()}
    broken = {layer for layer, level in outcomes if level == FAULT}
    if levels.get("job") != FAULT:  # or else it has said why it stopped
        if not levels.keys() >= probe.CHECKS.keys():
            findings.fault("job", f"the job ended early: {said}")
        elif not broken and ("driver", FINE) not in outcomes:
            findings.fault("job", "no check of the driver layer could be made")
    if broken:
        findings.warn("plugstack", f"meanwhile, use this in {where}: {_line_without(site, broken)}")
