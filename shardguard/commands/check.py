"""`shardguard check`."""

from __future__ import annotations

import argparse
from dataclasses import asdict

from ..check import accounts as check_accounts
from ..check import gpus as check_gpus
from ..check import layers as check_layers
from ..check import plugin as check_plugin
from ..check import submission as check_job
from ..check.findings import FAULT, STYLES, WARNING, Findings
from ..slurm.site import Site
from .exits import FOUND, OK
from .output import Screen, mib, print_json, table, text


def _examine(args: argparse.Namespace, findings: Findings) -> list[check_gpus.OneShard]:
    if args.job:
        check_job.examine(args, findings)
        return []
    with findings.about("plugstack"):
        site = Site(args.plugstack, args.timeout)
        flaws = site.conf.flaws if site.conf else []
        for flaw in flaws:
            findings.fault("slurm.conf", flaw)
        if flaws and not site.is_draft:
            return []  # every other test would fail for the same cause
        check_plugin.stack(site, findings)
        with findings.about("plugin"):
            check_plugin.installed(site, findings)
        with findings.about("settings"):
            settings = check_plugin.settings(site, findings)
            check_accounts.examine(site, settings, findings)
            check_layers.examine(site, settings, args.node, findings)
            return check_gpus.examine(site, settings, args.node, findings)
    return []


def run(args: argparse.Namespace) -> int:
    findings = Findings()
    gpus = _examine(args, findings)
    faults, warnings = (sum(found.level == level for found in findings.all) for level in (FAULT, WARNING))
    if args.json:
        checks = [found._asdict() for found in findings.all]
        print_json({"ok": not faults, "checks": checks, "gpus": list(map(asdict, gpus))})
        return FOUND if faults else OK

    screen = Screen()
    rows = ([text(found.level, STYLES[found.level]), found.topic, found.message] for found in findings.all)
    screen.show(table(("", "", ""), rows))
    if gpus:
        screen.say()
        headers = ("GPU", "TYPE", ">MEMORY", ">SHARDS", ">ONE SHARD", ">ITS CAP", "MONITORED")
        screen.show(table(headers, map(_row, gpus)))
    screen.say()
    screen.say(f"{faults} fault{'s' * (faults != 1)}, {warnings} warning{'s' * (warnings != 1)}")
    return FOUND if faults else OK


def _row(gpu: check_gpus.OneShard) -> list[object]:
    cap = "none" if gpu.shards == 1 else mib(gpu.cap_bytes) if gpu.cap_bytes else f"{gpu.fraction * 100:g}%"
    monitored = {True: "yes", False: "no", None: "-"}[gpu.monitored]
    index = "-" if gpu.index is None else gpu.index
    return [index, gpu.type or "-", mib(gpu.memory_bytes), gpu.shards, mib(gpu.shard_bytes), cap, monitored]
