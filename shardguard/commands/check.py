"""`shardguard check`."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from ..check import accounts, gpus, health, layers, plugin, submission
from ..check.findings import FAULT, FINE, WARNING, Findings
from ..slurm.site import Site
from ..text import plain
from .exits import FOUND, OK

STYLES = {FINE: "green", WARNING: "yellow", FAULT: "bold red"}


def _examine(args: argparse.Namespace, findings: Findings) -> list[gpus.OneShard]:
    with findings.about("plugstack"):
        site = Site(args.plugstack, args.timeout)
        for flaw in site.conf.flaws if site.conf else ():
            findings.fault("slurm.conf", flaw)
        if findings and not site.is_draft:
            return []  # every other test would fail for the same cause
        plugin.stack(site, findings)
        with findings.about("plugin"):
            plugin.installed(site, findings)
        with findings.about("settings"):
            settings = plugin.settings(site, findings)
            accounts.examine(site, settings, findings)
            layers.examine(site, settings, args.node, findings)
            return gpus.examine(site, settings, args.node, findings)
    return []


def _show(findings: Findings, shards: list[gpus.OneShard]) -> None:
    from .output import Screen, mib, table, text  # the health check must work without rich

    screen, rows = Screen(), []
    screen.show(table(("", "", ""), ([text(level, STYLES[level]), *rest] for level, *rest in findings)))
    for gpu in shards:
        index = "-" if gpu.index is None else gpu.index
        cap = mib(gpu.cap_bytes) if gpu.cap_bytes else f"{gpu.fraction * 100:g}%"
        sizes = [mib(gpu.memory_bytes), gpu.shards, mib(gpu.shard_bytes), cap if gpu.shards > 1 else "none"]
        rows.append([index, gpu.type or "-", *sizes, {True: "yes", False: "no", None: "-"}[gpu.monitored]])
    if rows:
        screen.say()
        screen.show(table(("GPU", "TYPE", ">MEMORY", ">SHARDS", ">ONE SHARD", ">ITS CAP", "MONITORED"), rows))
    faults, warnings = (sum(found.level == level for found in findings) for level in (FAULT, WARNING))
    screen.say()
    screen.say(f"{faults} fault{'s' * (faults != 1)}, {warnings} warning{'s' * (warnings != 1)}")


def run(args: argparse.Namespace) -> int:
    findings, shards = Findings(), []
    if args.health:
        health.examine(args, findings)
    elif args.job:
        with findings.about("job"):
            submission.examine(args, findings)
    else:
        shards = _examine(args, findings)
    faults = [found.message for found in findings if found.level == FAULT]
    if args.json:
        checks, sizes = [found._asdict() for found in findings], [asdict(gpu) for gpu in shards]
        print(json.dumps({"ok": not faults, "checks": checks, "gpus": sizes}, indent=2))
    elif not args.health:
        _show(findings, shards)
    elif news := faults or [found.message for found in findings if found.topic == "agent"]:
        print("shardguard: " + plain("; ".join(news)))  # one line, fit for a drained node's Reason
    return FOUND if faults else OK
