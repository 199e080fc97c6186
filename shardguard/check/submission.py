"""`shardguard check --job`: submits the probe in check/, and turns its results into findings."""

from __future__ import annotations

import argparse
import json
import re
import shlex
import sys

from ..errors import SetupError, ShareError, SlurmError
from ..option import TWIN
from ..settings import NEEDED_LAYER, WITHOUT_LIBRARY, Settings
from ..slurm import gres, listing, new_job
from ..slurm.site import Site
from ..text import plain
from . import job, probe
from .findings import Findings
from .probe import Result

QUEUED = re.compile(r"srun: job (\d+) queued")


def _say(line: str) -> None:
    print(plain(f"shardguard: {line}"), file=sys.stderr, flush=True)


def _flags(args: argparse.Namespace, settings: Settings) -> list[str]:
    """Without --partition: those in which the request would be capped, or the default one if it is such."""
    nodes, default = listing.nodes_and_default(args.timeout)
    request = args.gres or "shard:1"
    wanted = request.partition(":")[2].rpartition(":")[0].lower()
    offered = {
        partition
        for node in nodes
        for name, shards in gres.node_shards(node.gres)
        if shards and args.node in (None, node.name) and wanted in ("", name.lower())
        for partition in node.partitions
    }
    if not offered:
        which = f" of the type {wanted}" * bool(wanted) + f" on {args.node}" * bool(args.node)
        raise ShareError(f"Slurm lists no shards{which}; `sinfo -N -o '%N %G'` shows what it has")
    capped = offered.intersection(settings.partitions) or offered
    partitions = args.partition or ([default] if default in capped else sorted(capped))
    flags = [f"--gres={request}", f"--partition={','.join(partitions)}", "--time=2"]
    return [*flags, f"--nodelist={args.node}"] if args.node else flags


def _run(site: Site, flags: list[str]) -> list[Result]:
    installation = site.installation()
    try:
        python = json.loads(installation.manifest.read_text())["python"]
    except (ValueError, KeyError):
        raise SetupError(f"{installation.manifest} is damaged; run `shardguard build`") from None
    program = [*job.command(python, installation.packages, "probe"), str(site.timeout)]
    results, said = [], []
    _say(f"running a job to test the layers: srun {shlex.join(flags)}")
    # The option's variable replaces the caller's own opt-out, and works where srun has not loaded the plugin.
    with new_job.output("shardguard-check", [*flags, *program], {TWIN: "quiet"}, site.timeout) as lines:
        for line in lines:
            if probe.MARK in line:
                results.append(Result(*json.loads(line.partition(probe.MARK)[2])))
            elif queued := QUEUED.match(line):
                _say(f"job {queued[1]} is waiting in the queue; Ctrl-C cancels it")
            elif line.strip():
                said.append(line.strip()[:200])
    if not results:
        raise SlurmError(f"the job gave no result: {'; '.join(said[-3:])}")
    if results[-1].outcome not in (probe.DONE, probe.STOPPED):
        results.append(Result(probe.STOPPED, f"the job ended early: {'; '.join(said[-3:])}"))
    return results


def _line_without(site: Site, broken: set[str]) -> str:
    line = site.line()
    layers = [name for name in site.settings().layers if not broken & {name, NEEDED_LAYER.get(name)}]
    words = [word.strip() for word in line.words if not word.startswith("layers=")]
    words.insert(0, "layers=" + ",".join(layers or WITHOUT_LIBRARY))
    return " ".join(("required" if line.required else "optional", line.plugin, *words))


def examine(args: argparse.Namespace, findings: Findings) -> None:
    results: list[Result] = []
    with findings.about("job"):
        site = Site(None, args.timeout)
        settings = site.settings()
        probe.require_cap("report_mode" if settings.mode == "report" else "")
        if "driver" not in settings.layers:
            raise SetupError(f"{site.line().where} does not have the driver layer, which is what this tests")
        results = _run(site, _flags(args, settings))
    for outcome, message, topic, layer in results:
        if outcome in (probe.PASSED, probe.ABOUT):
            findings.ok(topic, message)
        elif outcome == probe.SKIPPED:
            findings.warn(topic, f"not checked: {message}")
        elif outcome != probe.DONE:
            findings.fault(topic, f"the {layer} layer does not hold: {message}" if layer else message)
    if broken := {result.layer for result in results if result.outcome == probe.FAILED}:
        findings.warn(
            "plugstack", f"meanwhile, use this in {site.line().where}: {_line_without(site, broken)}"
        )
    elif findings.all[-1].topic != "job" and not any(
        (result.outcome, result.layer) == (probe.PASSED, "driver") for result in results
    ):
        findings.fault("job", "no check of the driver layer could be made")
