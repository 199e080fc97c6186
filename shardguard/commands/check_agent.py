"""The part of `check` that asks the node's agent. Without one, launches are slower, and still capped."""

from __future__ import annotations

import os
import time

from ..installation import Installation
from ..node import warm
from ..node.site import Site
from ..settings import Settings
from .findings import Findings

PATIENCE = 5.0  # seconds, in which an agent replaces its warm policy or follows a new installation


def _problem(node_dir: str, installation: Installation) -> str:
    try:
        return (
            "" if warm.serves(node_dir, 1) == warm.identity(installation) else "it runs another installation"
        )
    except OSError as error:
        return error.strerror or "it does not answer"


def examine(site: Site, settings: Settings, node: str, findings: Findings) -> None:
    if os.geteuid() != site.daemon_uid or site.is_draft or not site.plugin().is_file():
        return  # only slurmd's user can reach the socket
    installation = site.installation()
    deadline = time.monotonic() + min(site.timeout, PATIENCE)
    while (cause := _problem(f"{settings.state_dir}/{node}", installation)) and time.monotonic() < deadline:
        time.sleep(0.1)
    if cause:
        advice = "look in syslog, or restart slurmd"
        findings.warn("agent", f"steps start without the agent, and so more slowly: {cause}; {advice}")
    else:
        findings.ok("agent", "it has this installation's policy waiting")
