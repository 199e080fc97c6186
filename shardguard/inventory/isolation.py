"""Runs a `slurmd -G` that must leave the live slurmd alone.

Given the site's own files, that second slurmd would, before it lists anything:

- remove and rebind /run/slurm/sack.socket under auth/slurm, which breaks every Slurm client on the node;
- set up cgroup v2, and move into the live daemon's scope;
- under cgroup v1, from Slurm 25.05, lift the live daemon's memory and CPU limits (MemSpecLimit);
- send a reconfigure request to every slurmstepd in SlurmdSpoolDir, and rewrite the hwloc file there.

So it gets a new slurm.conf with only the settings that decide which GPUs a node has. Every Include is already
expanded, so no relative path can lead out of the private folder.
"""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from pathlib import Path

from ..errors import SlurmError
from ..slurm.conf import SlurmConf

# Slurm's own rpm packages lack auth/none, so the site's AuthType has to stay.
COPIED = ("ClusterName", "AuthType", "CredType", "GresTypes", "PluginDir", "SelectType")
NODE_LINE = re.compile(r"(?:^|\s)(NodeName\s*=.*)", re.IGNORECASE)
DEFAULT_LINE = re.compile(r'NodeName\s*=\s*"?DEFAULT"?\s', re.IGNORECASE)
TOPOLOGY = re.compile(r"(CPUs|Boards|SocketsPerBoard|CoresPerSocket|ThreadsPerCore)=", re.IGNORECASE)
HUGE_TOPOLOGY = "CPUs=8192 Boards=1 SocketsPerBoard=1 CoresPerSocket=8192 ThreadsPerCore=1"
# Without cgroup v2 it finds no dmem region, and Slurm 26.11 stops at one that is named and missing.
DMEM_REGION = re.compile(r'\bDmemRegion\s*=\s*("[^"]*"|\S*)', re.IGNORECASE)
# These hand over the live daemon's descriptors, keys and systemd unit.
LIVE_DAEMONS_VARIABLES = ("SLURM", "SACK_", "NOTIFY_SOCKET", "LISTEN_", "RUNTIME_DIRECTORY")


def _node_lines(site: SlurmConf, dynamic_line: str) -> list[str]:
    """A dynamic node is written out as a static one, since -Z writes to the default spool folder."""
    parameters = site.get("SlurmdParameters").split(",")
    lines = [found[1] for found in map(NODE_LINE.search, site.lines) if found]
    defaults = list(filter(DEFAULT_LINE.match, lines))
    if TOPOLOGY.search(dynamic_line):
        lines, parameters = [*defaults, dynamic_line], [*parameters, "config_overrides"]
    elif dynamic_line:  # given more CPUs than it finds, slurmd takes the hardware's topology, as under -Z
        lines = [*defaults, f"{dynamic_line} {HUGE_TOPOLOGY}"]
        parameters = [word for word in parameters if word.lower() != "config_overrides"]
    chosen = ",".join(filter(None, parameters))
    return [f"SlurmdParameters={chosen}", *lines] if chosen else lines


def _write_configuration(folder: str, site: SlurmConf, dynamic_line: str, cgroup_plugin: str) -> None:
    gres = site.lines_of("gres.conf")
    if site.missing:
        raise SlurmError(f"the included file {site.missing[0]} does not exist")
    settings = {key: site.get(key) for key in COPIED}
    settings.update(
        AuthInfo="disable_sack" if site.get("AuthType") == "auth/slurm" else site.get("AuthInfo"),
        SlurmctldHost="localhost",  # required, and never contacted
        SlurmdSpoolDir=folder,
        SlurmdPidFile=f"{folder}/slurmd.pid",
    )
    lines = [f'{key}="{value}"' for key, value in settings.items() if value]
    files = {
        "slurm.conf": lines + _node_lines(site, dynamic_line),
        "gres.conf": gres and [DMEM_REGION.sub("", line) for line in gres],
        "cgroup.conf": [f"CgroupPlugin={cgroup_plugin}", f'CgroupMountpoint="{folder}"'],
        "slurm.key": [os.urandom(64).hex()],  # auth/slurm needs one to start; this one opens nothing
    }
    for name, content in files.items():
        if content is not None:
            Path(folder, name).touch(0o600)
            Path(folder, name).write_bytes(os.fsencode("\n".join(content) + "\n"))


def list_gres(
    program: str, node: str, site: SlurmConf, dynamic_conf: str | None, cgroup_plugin: str, timeout: float
) -> subprocess.CompletedProcess[str]:
    """SLURM_CONFIG_FETCH, like AuthInfo=disable_sack, keeps auth/slurm from opening its socket."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(LIVE_DAEMONS_VARIABLES)}
    dynamic_line = "" if dynamic_conf is None else f"NodeName={node} {dynamic_conf}"
    with tempfile.TemporaryDirectory(prefix="shardguard-gres-") as folder:
        _write_configuration(folder, site, dynamic_line, cgroup_plugin)
        return subprocess.run(
            # Without -D, Slurm 24.11.0 to 24.11.2 detach and print nothing.
            ["slurmd", "-G", "-D", "-v", "-f", f"{folder}/slurm.conf", "-N", node, "-L", "/dev/null"],
            executable=program,  # Debian's is slurmd-wlm, and under that name it lists nothing
            env={**env, "SLURM_CONF": f"{folder}/slurm.conf", "SLURM_CONFIG_FETCH": "1"},
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=max(timeout, 0),
        )
