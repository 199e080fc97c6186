"""The part of `check` about the node's agent. Without one, launches are slower, and still capped."""

from __future__ import annotations

import os
import time

from ..agent import supervisor, warm
from ..settings import Settings
from ..slurm import processes
from ..slurm.site import Site
from .findings import Findings

PATIENCE = 5.0  # seconds, in which an agent replaces its warm policy or follows a new installation
WITHOUT = "steps start without the agent, and so more slowly"


def is_supervised(site: Site, settings: Settings, node: str, findings: Findings) -> bool:
    """Warns if the node needs a supervisor and has none. Only slurmd's user is sure to see that process."""
    kept = site.inventory(node, settings)
    if os.geteuid() != site.daemon_uid or site.is_draft or (kept and not kept.has_shards()):
        return False
    named = (pid for pid, process in processes.living().items() if process.name == supervisor.NAME)
    words = (word for pid in named for word in processes.command_line(pid, site.daemon_uid).split(b"\0"))
    if any(os.fsdecode(word).rstrip("/") == settings.state_dir for word in words):
        return True
    findings.warn("agent", f"{WITHOUT}: its supervisor is not running; restart slurmd")
    return False


def examine(site: Site, settings: Settings, node: str, findings: Findings) -> None:
    if not site.plugin().is_file() or not is_supervised(site, settings, node, findings):
        return
    deadline = time.monotonic() + min(site.timeout, PATIENCE)
    while True:
        try:
            if warm.serves(f"{settings.state_dir}/{node}", 1) == warm.identity(site.installation()):
                findings.ok("agent", "it has this installation's policy waiting")
                return
            cause = "it runs another installation"
        except OSError as error:
            cause = error.strerror or "it does not answer"
        if time.monotonic() > deadline:
            findings.warn("agent", f"{WITHOUT}: {cause}; look in syslog, or restart slurmd")
            return
        time.sleep(0.1)
