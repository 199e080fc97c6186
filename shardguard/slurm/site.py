"""The cluster as this machine sees it: its plugstack line, the installation named there, and this node."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import SetupError, ShardguardError, SlurmError
from ..installation import Installation
from ..inventory import inventory
from ..settings import Settings
from ..state.job_folders import JobFolders
from . import command, conf, listing
from .plugstack import Line, Plugstack

if TYPE_CHECKING:
    from .controller import Controller

USUAL_PLUGIN_DIRS = ("/usr/lib64/slurm", "/usr/local/lib/slurm", "/usr/lib/slurm", "/usr/lib/*/slurm-wlm")


class NotEnabled(ShardguardError):
    """plugstack.conf has no line for the plugin."""


def _slurm_conf(timeout: float) -> conf.SlurmConf:
    if path := conf.on_disk():
        return conf.SlurmConf(path, conf.ConfFiles())

    from ..gpus.helper import Helper  # these are slow to import, and `sbatch --shard-mem` waits
    from . import library

    try:
        named, fetched = Helper("Slurm's library", timeout).call(library.configuration)
        if named:
            return conf.SlurmConf(Path(named), conf.ConfFiles())
        if "slurm.conf" not in fetched:  # Slurm 22.05 closes that one as soon as it has read it
            shown = command.run(timeout, "scontrol", "show", "config")
            fetched["slurm.conf"] = os.fsencode(shown.replace("(null)", ""))
    except ShardguardError as error:
        advice = "set SLURM_CONF, or try `shardguard sandbox` on a machine without a cluster"
        raise SlurmError(f"cannot find the cluster's slurm.conf ({error}); {advice}") from None
    return conf.SlurmConf(conf.FETCHED / "slurm.conf", conf.ConfFiles(fetched))


class Site:
    def __init__(self, plugstack: Path | None, timeout: float) -> None:
        """With a `plugstack` of the caller's choice, a machine needs no cluster."""
        self.timeout = timeout
        self.is_draft = plugstack is not None
        self.conf = _slurm_conf(timeout) if not plugstack or conf.on_disk() else None
        self.daemon_uid = self.conf.daemon_uid if self.conf else 0
        self._files = self.conf.files if self.conf else conf.ConfFiles()
        path = plugstack or (self.conf and self.conf.plugstack)
        assert path
        self.plugstack = Plugstack(path, self._files)
        if plugstack and not self.plugstack.exists:
            raise SlurmError(f"{plugstack} does not exist")

    def reread(self) -> None:
        """As each new step does."""
        self.plugstack = Plugstack(self.plugstack.path, self._files)

    def hides_jobs(self) -> bool:
        return self.conf is not None and conf.may_hide_jobs(self.conf.path, self._files)

    def line(self) -> Line:
        for line in self.plugstack.ours:
            return line
        if self.conf and self.conf.flaws and not self.is_draft:  # so its PlugStackConfig may have been missed
            raise SlurmError(self.conf.flaws[0])
        for ignored in self.plugstack.ignored:
            if ignored.is_ours:
                raise NotEnabled(f"the plugin is not enabled: {ignored}")
        state = "has no line for it" if self.plugstack.exists else "does not exist"
        raise NotEnabled(f"the plugin is not enabled: {self.plugstack.path} {state}; run `shardguard setup`")

    def settings(self) -> Settings:
        return Settings(self.line().words)

    def plugin(self) -> Path:
        """Slurm looks for a bare name in PluginDir."""
        name = self.line().plugin
        folders = self.conf.get("PluginDir") if self.conf else ""
        for folder in folders.split(":") if folders else USUAL_PLUGIN_DIRS:
            for found in [] if name.startswith("/") else self._files.matching(Path(folder, name)):
                return found
        return Path(name)

    def installation(self) -> Installation:
        plugin, remedy = self.plugin(), "install it, or correct the path"
        if not plugin.is_absolute() or not plugin.is_file():
            raise SetupError(f"{self.line().where} names {plugin}, which is not a file here; {remedy}")
        # Its own path first: lib/slurm may be a link into another tree.
        found = [Installation(path.parent.parent.parent) for path in (plugin, plugin.resolve())]
        return next((installation for installation in found if installation.manifest.exists()), found[0])

    def nodes(self) -> list[listing.Node]:
        return self.nodes_and_default()[0]

    def nodes_and_default(self) -> tuple[list[listing.Node], str]:
        if not self.conf:
            raise SlurmError("this machine has no slurm.conf; set SLURM_CONF")
        return listing.nodes_and_default(self.timeout)

    def find_node(self, given: str | None, settings: Settings, ask: bool = True) -> str | None:
        """This machine's name in Slurm; None on a login node. It may `ask` the controller, last."""
        if named := given or os.environ.get("SLURMD_NODENAME"):
            return named
        kept = [path.parent.name for path in Path(settings.state_dir).glob("*/inventory")]
        for name in kept:
            if name in listing.host_names() or len(kept) == 1:
                return name
        with contextlib.suppress(SlurmError):
            return next(iter(listing.nodes_on_this_host(self.timeout) if ask and self.conf else ()), None)
        return None

    def node(self, given: str | None, settings: Settings) -> str:
        if name := self.find_node(given, settings):
            return name
        raise SlurmError("cannot tell which of Slurm's nodes this is; run this on a GPU node, or give --node")

    def inventory(self, node: str, settings: Settings) -> inventory.Inventory | None:
        return inventory.load(settings.state_dir, node, self.daemon_uid)

    def job_folders(self, node: str, settings: Settings) -> JobFolders:
        return JobFolders(settings.state_dir, node, self.daemon_uid)

    def controller(self, node: str) -> Controller:
        from .controller import Controller

        return Controller(self.installation(), node, self.timeout)
