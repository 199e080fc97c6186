"""`shardguard check --health`, for HealthCheckProgram: is an enabled plugin capping this node's steps?

A site may drain the node on a fault, so a busy controller, GPU or agent is none.
An agent that will not come back is a line of output, and no fault: its steps are still capped.
"""

from __future__ import annotations

import argparse
import contextlib
import os

from ..errors import SetupError
from ..slurm import command, processes
from ..slurm.site import Site
from . import agent, layers, plugin
from .findings import Findings


def _slurmd() -> str:
    """The slurmd above this process, which gives its health check no PATH; or else the one on PATH."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1:
            program = os.readlink(f"/proc/{pid}/exe").removesuffix(" (deleted)")
            if os.path.basename(program) in ("slurmd", "slurmd-wlm"):
                return program
            pid = processes.stat(pid).parent
    if on_path := command.program("slurmd"):
        return on_path
    raise SetupError("cannot find slurmd; run `check --health` on a node, with slurmd's folder on PATH")


def examine(args: argparse.Namespace, findings: Findings) -> None:
    site = Site(args.plugstack, args.timeout)
    if not site.plugstack.ours and not any(line.is_ours for line in site.plugstack.ignored):
        findings.ok("plugstack", f"{site.plugstack.path} does not enable the plugin")
        return
    with findings.about("plugstack"):
        site.line()
        with findings.about("plugin"):
            installation = site.installation()
            plugin.require_release(site, [_slurmd()], findings)
            plugin.loads(site, installation, findings)
        with findings.about("settings"):
            settings = plugin.settings(site, findings)
            node = site.find_node(args.node, settings, ask=False)
            layers.room_for_ledgers(site, settings, node, findings)
            if node:
                agent.is_supervised(site, settings, node, findings)
