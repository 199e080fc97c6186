"""Whether an installation is in use, so that removing it would take the caps from jobs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..errors import SetupError, ShardguardError
from ..installation import Installation
from ..slurm import conf, owners, processes
from ..slurm.site import Site
from ..text import listed

STEP_PAGE = b"/memfd:shardguard"  # spank/stepd.c maps it only in a step that has a policy


def _jobs(plugin: Path) -> Iterator[str]:
    """This machine's, by their slurmstepd. The line that named their state_dir is gone by now."""
    for pid in processes.living():
        if title := owners.TITLE.match(processes.command_line(pid, os.geteuid())):
            with contextlib.suppress(OSError):
                mapped = Path(f"/proc/{pid}/maps").read_bytes()
                if STEP_PAGE in mapped and b" " + bytes(plugin) in mapped:
                    yield title[1].decode()


def require_unused(installation: Installation) -> None:
    plugin, first = installation.plugin.resolve(), []
    with contextlib.suppress(ShardguardError):  # such as that it is not enabled
        if conf.on_disk() and (site := Site(None, 0)).plugin().resolve() == plugin:
            line = site.line()
            # apt and dnf also remove a package in order to upgrade Slurm. A refusal would stop that half way.
            if installation.simulator.exists() and not line.required:
                print(f"shardguard: without the package, {line.where} caps nothing", file=sys.stderr)
            else:
                first.append(f"remove the line at {line.where}")
    if jobs := sorted(set(_jobs(plugin)), key=int):
        first.append(f"let these shard jobs end: {listed(jobs, 10)}")
    if first and plugin.exists() and os.environ.get("SHARDGUARD_FORCE") != "1":
        raise SetupError(
            f"the installation under {installation.prefix} is in use, and jobs would lose their caps. "
            f"First {', and '.join(first)}. SHARDGUARD_FORCE=1 removes it anyway"
        )
