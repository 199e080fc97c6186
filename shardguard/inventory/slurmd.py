"""Runs `slurmd -G`, for the keeper, or for a launch that has no other source of shard counts."""

from __future__ import annotations

import contextlib
import functools
import getopt
import glob
import os
import re
import socket
import stat
import subprocess
import time
from pathlib import Path

from ..errors import SlurmError
from ..gpus.files import identify
from ..slurm import conf, hostlist, listing
from ..text import quote
from . import gres_report, isolation
from .device import Device

VERSION_TIMEOUT = 2  # seconds


def _is_hidden(path: str) -> bool:
    """Whether this process may not read the file, although its mode would allow it."""
    try:
        status = os.stat(path)
    except OSError:
        return False
    by_group = status.st_mode & stat.S_IRGRP and status.st_gid in (os.getegid(), *os.getgroups())
    by_mode = by_group or status.st_mode & stat.S_IROTH or not os.geteuid()
    return bool(by_mode) and not os.access(path, os.R_OK)


def sees_every_gpu() -> bool:
    """False inside a device cgroup, where AutoDetect would spread the node's shards over too few GPUs."""
    if not all(os.access(path, os.R_OK) for path in glob.glob("/dev/nvidia[0-9]*")):
        return False
    return not any(map(_is_hidden, glob.glob("/dev/nvidia-caps/*") + glob.glob("/dev/dri/renderD*")))


class Slurmd:
    """How to run this node's slurmd."""

    def __init__(self, program: str, node: str, dynamic: str | None = None, is_future: bool = False) -> None:
        self.program = program.removesuffix(" (deleted)")  # as /proc has it after an upgrade
        self.node = node  # "" until `find_name` has found it
        self.is_future = is_future
        self.dynamic_conf = dynamic  # a dynamic node's --conf; None for a node that slurm.conf lists
        self.conf = Path(os.environ.get("SLURM_CONF", conf.USUAL[0]))

    @classmethod
    def started_as(cls, program: str, arguments: list[str]) -> Slurmd:
        """Reads the running daemon's `-N`, a dynamic node's `-Z --conf`, and a future node's `-F`."""
        flags: dict[str, str] = {}
        rest = list(arguments)
        while rest:
            word = re.sub(r"^(-[bcCDGhMsvVZ]*F).*", r"\1", rest.pop(0))  # -F takes an optional feature
            takes_value = word == "--conf" or re.fullmatch(r"-[bcCDGhMsvVZ]*[dfLnN]", word)
            words = [word, rest.pop(0)] if takes_value and rest else [word]
            with contextlib.suppress(getopt.GetoptError):  # a flag that has no bearing on the GPUs
                flags.update(getopt.gnu_getopt(words, "bcCd:Df:FGhL:Mn:N:svVZ", ["conf="])[0])
        if "-Z" in flags:  # such a node has the host's full name, even where slurm.conf lists the host
            return cls(program, flags.get("-N", socket.gethostname()), flags.get("--conf", ""))
        return cls(program, "", is_future=True) if "-F" in flags else cls(program, flags.get("-N", ""))

    def _node_lines(self) -> list[dict[str, str]]:
        """The settings of each NodeName line of slurm.conf, with the defaults that hold for it."""
        defined, default = [], {}
        for line in self._read().lines:
            pairs = dict(conf.pairs(line))
            if pairs.get("nodename", "").upper() == "DEFAULT":
                default.update(pairs)
            elif "nodename" in pairs:
                defined.append({"gres": "", **default, **pairs})
        return defined

    def _listed_name(self) -> str:
        """As slurmd finds it: the node whose NodeHostname is this host, one of its aliases, or localhost."""
        nodes: dict[str, str] = {}
        for line in self._node_lines():
            names = hostlist.expand(line["nodename"])
            for host, name in zip(hostlist.expand(line.get("nodehostname", "")) or names, names):
                nodes.setdefault(host, name)
        full, short = listing.host_names()
        hosts = [short, full]
        with contextlib.suppress(OSError):
            if short not in nodes:
                canonical, aliases, _ = socket.gethostbyname_ex(full)
                hosts += [canonical, *aliases]
        return next((nodes[host] for host in (*hosts, "localhost") if host in nodes), short)

    def find_name(self, timeout: float) -> None:
        """The controller chooses a future node's name, and records the host as that node's NodeHostName."""
        if not self.is_future:
            self.node = self._listed_name()
            return
        beside = os.path.join(os.path.dirname(self.program), "../bin/scontrol")  # slurmd's PATH may lack it
        names = listing.nodes_on_this_host(timeout, beside if os.path.exists(beside) else "scontrol")
        if len(names) != 1:
            raise SlurmError(f"slurmd runs with -F, and Slurm lists {len(names)} nodes on this host, not one")
        self.node = names[0]

    @functools.cached_property
    def _release(self) -> tuple[int, int] | None:
        with contextlib.suppress(SlurmError):
            major, minor, _ = listing.release(VERSION_TIMEOUT, self.program).split(".")
            return int(major), int(minor)
        return None

    def _read(self) -> conf.SlurmConf:
        return conf.SlurmConf(self.conf, conf.ConfFiles(), self._release)

    def stamps(self) -> dict[str, str]:
        """The state of the files that decide the answer. An edit during the read counts as a change."""
        files = conf.ConfFiles()
        with contextlib.suppress(SlurmError):  # `devices` reports it
            conf.SlurmConf(self.conf, files, self._release).lines_of("gres.conf")
        return files.stamps

    def shows_jobs(self) -> bool:
        """Whether slurm.conf is known to let every user see every job."""
        return not conf.may_hide_jobs(self.conf, conf.ConfFiles(), self._release)

    def alike(self) -> str:
        """The nodes that slurm.conf gives the same GPUs as this one, as a host list.

        GPUs without a type may be any model, so then only the nodes of this node's own line count.
        """
        defined = [(line["nodename"], line["gres"]) for line in self._node_lines()]
        own = next((entry for entry in defined if self.node in hostlist.expand(entry[0])), None)
        if not own or not re.search(r"\bgpu:[^:,]+:", own[1]):
            return own[0] if own else ""
        return ",".join(names for names, gres in defined if gres == own[1])

    def _cgroup_plugins(self) -> tuple[str, ...]:
        """Those to try in turn."""
        return (conf.idle_cgroup_plugin(self._release),) if self._release else ("disabled", "cgroup/v1")

    def devices(self, timeout: float) -> list[Device]:
        deadline = time.monotonic() + timeout
        site, failure = self._read(), ""
        for plugin in self._cgroup_plugins():
            try:
                left = deadline - time.monotonic()
                result = isolation.list_gres(self.program, self.node, site, self.dynamic_conf, plugin, left)
            except subprocess.TimeoutExpired:
                raise SlurmError("slurmd -G did not finish in time") from None
            except OSError as error:
                raise SlurmError(f"slurmd -G cannot run: {error}") from None
            if result.returncode == 0 and result.stdout.strip():
                return list(map(identify, gres_report.parse(result.stdout)))
            failure = failure or (result.stdout.strip().splitlines() or ["it printed nothing"])[-1]
        raise SlurmError(f"slurmd -G failed: {quote(failure.partition('fatal: ')[2] or failure)}")
