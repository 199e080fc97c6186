"""The part of `check` about the layers: what the line leaves out, and what keeps a layer from holding."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from ..inventory.device import AMD
from ..inventory.devices import likely_vendor
from ..layers.apply import suited
from ..settings import LAYERS, Settings
from ..slurm.conf import SlurmConf, pairs
from ..slurm.site import Site
from ..state import ledger, writes
from ..state.job_state import is_protected
from .findings import Findings

WITHOUT = {
    "driver": "a job's processes can pass its budget together, and a script can lose the cap",
    "view": "programs that size themselves by the card plan for all of it",
}
NO_SLICES = "compute=share changes nothing without the driver layer, which needs NVIDIA's Linux driver"
ENROOT_HOOK = "share/shardguard/containers/enroot/60-shardguard.sh"
ENROOT_CONFIGURATIONS = ("/etc/enroot", "/usr/local/etc/enroot")
PRIVATE_DIRS = "/tmp,/dev/shm"  # the default of job_container.conf's Dirs
# What a job's first step makes: up to four folders, and its lock, query, record, option and ledger.
JOB_FILES, JOB_BYTES = 9, ledger.SIZE + 2 * 4096


def _pyxis(site: Site, findings: Findings) -> None:
    if not any("pyxis" in Path(line.plugin).name.lower() for line in site.plugstack.lines):
        return
    enroot, named = shutil.which("enroot"), os.environ.get("ENROOT_SYSCONF_PATH")
    beside = [str(Path(enroot).resolve().parent.parent / "etc/enroot")] if enroot else []
    folders = [named] if named else [*ENROOT_CONFIGURATIONS, *beside]
    hooks = (hook for folder in folders for hook in Path(folder).glob("hooks.d/*.sh"))  # what enroot runs
    if any(os.access(hook, os.X_OK) and b"SHARDGUARD_WROTE" in hook.read_bytes() for hook in hooks):
        findings.ok("layers", "enroot has the hook that takes the layers into pyxis's containers")
        return
    danger = "without the enroot hook, only the variables hold a pyxis container"
    remedy = "this machine has no enroot, so run `check` on a GPU node"
    if enroot or site.find_node(None, site.settings()):
        remedy = f"link {site.installation().prefix / ENROOT_HOOK} into /etc/enroot/hooks.d/"
    findings.warn("layers", f"{danger}; {remedy}")


def _hidden_ledgers(conf: SlurmConf, state_dir: str, findings: Findings) -> None:
    """job_container/tmpfs gives each job empty folders of its own. Slurm 25.11 renamed the plugin."""
    if not any("tmpfs" in conf.get(key) for key in ("JobContainerType", "NamespaceType")):
        return
    lines = conf.lines_of("job_container.conf") or []
    given = [value for line in lines for key, value in pairs(line) if key == "dirs"]
    for folder in filter(None, ",".join(given or [PRIVATE_DIRS]).split(",")):
        if any(Path(place).is_relative_to(folder) for place in (state_dir, os.path.realpath(state_dir))):
            cause = f"job_container/tmpfs hides state_dir={state_dir} from jobs"
            effect = "under the driver layer each process gets the whole budget"
            findings.fault("layers", f"{cause}, so {effect}; move state_dir out of {folder}")
            return


def _on_this_node(site: Site, settings: Settings, node: str | None) -> tuple[str, ...]:
    """The line's layers, less those that stand aside on every sharded GPU here. A login node has them all."""
    if not node:
        return settings.layers
    kept = site.inventory(node, settings)
    if not kept:
        return suited(settings.layers, [likely_vendor() != AMD])
    countable = [gpu.is_countable for gpu in kept.devices if gpu.shards]
    return suited(settings.layers, [any(countable)]) if countable else ()


def room_for_ledgers(site: Site, settings: Settings, node: str | None, findings: Findings) -> None:
    """On a node. Without a name for it, `state_dir` itself is judged."""
    if settings.mode == "report" or "driver" not in _on_this_node(site, settings, node):
        return
    node_dir = Path(settings.state_dir, node or "")
    if node and node_dir.exists() and not is_protected(node_dir.stat(), site.daemon_uid):
        cause = f"users can write to {node_dir}"
    elif lack := writes.why_no_room(str(node_dir), JOB_BYTES, JOB_FILES, site.daemon_uid):
        cause = f"the filesystem of state_dir={settings.state_dir} {lack}"
    else:
        return
    findings.fault("layers", f"{cause}, so new jobs get no ledger, and can pass their budgets")


def examine(site: Site, settings: Settings, given: str | None, findings: Findings) -> None:
    effects = [f"without {name}, {effect}" for name, effect in WITHOUT.items() if name not in settings.layers]
    used = ("" if len(settings.layers) == len(LAYERS) else "only ") + ", ".join(settings.layers)
    advice = f": {'; '.join(effects)}. Remove layers= to have them all" if effects else ""
    findings.ok("layers", used + advice)  # no warning: a line without these is the site's choice
    with findings.about("layers"):
        node = site.find_node(given, settings, ask=False)
        layers = _on_this_node(site, settings, node)
        if node:
            room_for_ledgers(site, settings, node, findings)
        if settings.compute == "share" and layers and "driver" not in layers:
            findings.warn("compute", NO_SLICES)
        if "driver" in layers:
            if site.conf:
                _hidden_ledgers(site.conf, settings.state_dir, findings)
            _pyxis(site, findings)
