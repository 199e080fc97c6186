"""The files that need no compiler: manuals, the service, container recipes and the acceptance suite."""

from __future__ import annotations

import os
from pathlib import Path

from . import tree

# Files and whole folders, by their place under the prefix.
ORIGINS = {
    "lib/systemd/system/shardguard-watch.service": "packaging/shardguard-watch.service",
    "share/shardguard/shardguard.rules.yml": "packaging/shardguard.rules.yml",
    "share/shardguard/shardguard.dashboard.json": "packaging/shardguard.dashboard.json",
    "share/shardguard/shardguard-login.sh": "packaging/shardguard-login.sh",
    "share/man/man1/shardguard.1": "packaging/man/shardguard.1",
    "share/man/man8/spank_shardguard.8": "packaging/man/spank_shardguard.8",
    "share/bash-completion/completions/shardguard": "packaging/shardguard.bash",
    "share/shardguard/acceptance": "acceptance",
    "share/shardguard/containers": "packaging/containers",
    "share/shardguard/containers/apptainer/bin/singularity": "packaging/containers/apptainer/bin/apptainer",
    # shardguard/layers/view.py mounts these.
    "lib/shardguard/apptainer/start.sh": "packaging/containers/apptainer/start.sh",
    "lib/shardguard/apptainer/environment.sh": "packaging/containers/apptainer/environment.sh",
    "lib/shardguard/apptainer/state/README": "packaging/containers/apptainer/mount-point.txt",
}


def render(sources: Path, prefix: Path, stage: Path) -> None:
    """Writes each at its place under `stage`, with the prefix filled in."""
    for place, origin in ORIGINS.items():
        spelt = str(prefix).rstrip("/").replace("-", r"\-" if "/man/" in place else "-")
        for name, path in (tree.files_in(sources / origin) or {"": sources / origin}).items():
            tree.write(stage / place / name, os.fsdecode(path.read_bytes()).replace("@PREFIX@", spelt))
