"""`shardguard check --health`, for HealthCheckProgram: is an enabled plugin capping this node's steps?

A site may drain the node on a fault, so a busy controller, GPU or agent is none.
An agent that will not come back is a line of output, and no fault: its steps are still capped.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os

from ..commands.exits import FOUND, OK
from ..errors import SetupError
from ..slurm import command, processes
from ..slurm.site import Site
from ..text import plain
from . import agent as check_agent
from . import layers as check_layers
from . import plugin as check_plugin
from .findings import FAULT, WARNING, Findings


def _calling_slurmd() -> str | None:
    """The program of the slurmd above this process, which gives its health check no PATH to find it by."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
            if os.path.basename(program) in ("slurmd", "slurmd-wlm"):
                return program
            pid = processes.stat(pid).parent
    return None


def _plugin(site: Site, findings: Findings) -> None:
    installation = site.installation()
    slurmd = _calling_slurmd() or command.program("slurmd")
    if not slurmd:
        raise SetupError("cannot find slurmd; run `check --health` on a node, with slurmd's folder on PATH")
    if check_plugin.fits_release(site, [slurmd], findings):
        check_plugin.loads(site, installation, findings, with_cffi=False)


def _examine(args: argparse.Namespace, findings: Findings) -> None:
    site = Site(args.plugstack, args.timeout)
    if not site.plugstack.ours and not any(line.is_ours for line in site.plugstack.ignored):
        findings.ok("plugstack", f"{site.plugstack.path} does not enable the plugin")
        return
    with findings.about("plugstack"):
        site.line()
        with findings.about("plugin"):
            _plugin(site, findings)
        with findings.about("settings"):
            settings = check_plugin.settings(site, findings)
            node = site.find_node(args.node, settings, ask=False)
            check_layers.room_for_ledgers(site, settings, node, findings)
            if node:
                check_agent.is_supervised(site, settings, node, findings)


def run(args: argparse.Namespace) -> int:
    findings = Findings()
    _examine(args, findings)
    faults = [found.message for found in findings.all if found.level == FAULT]
    lost = [found.message for found in findings.all if (found.level, found.topic) == (WARNING, "agent")]
    if args.json:
        checks = [found._asdict() for found in findings.all]
        print(json.dumps({"ok": not faults, "checks": checks, "gpus": []}, indent=2))
    elif faults or lost:
        print("shardguard: " + plain("; ".join(faults or lost)))  # one line, fit for a drained node's Reason
    return FOUND if faults else OK
