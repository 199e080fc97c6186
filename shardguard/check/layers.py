"""The part of `check` about the layers: what the line leaves out, and what keeps a layer from holding."""

from __future__ import annotations

import os
import shutil
from pathlib import Path, PurePath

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


def _missing(settings: Settings, findings: Findings) -> None:
    """Not a warning: a line without these is the site's choice."""
    effects = [f"without {name}, {effect}" for name, effect in WITHOUT.items() if name not in settings.layers]
    used = ("" if len(settings.layers) == len(LAYERS) else "only ") + ", ".join(settings.layers)
    advice = f": {'; '.join(effects)}. Remove layers= to have them all" if effects else ""
    findings.ok("layers", used + advice)


def _has_enroot_hook(enroot: str | None) -> bool:
    """enroot runs the executable files that end in .sh."""
    beside = [str(Path(enroot).resolve().parent.parent / "etc/enroot")] if enroot else []
    named = os.environ.get("ENROOT_SYSCONF_PATH")
    folders = [named] if named else [*ENROOT_CONFIGURATIONS, *beside]
    hooks = (hook for folder in folders for hook in Path(folder).glob("hooks.d/*.sh"))
    return any(os.access(hook, os.X_OK) and b"SHARDGUARD_WROTE" in hook.read_bytes() for hook in hooks)


def _pyxis(site: Site, findings: Findings) -> None:
    if not any("pyxis" in Path(line.plugin).name.lower() for line in site.plugstack.lines):
        return
    enroot = shutil.which("enroot")
    if _has_enroot_hook(enroot):
        findings.ok("layers", "enroot has the hook that takes the layers into pyxis's containers")
        return
    danger = "without the enroot hook, only the variables hold a pyxis container"
    if enroot or site.find_node(None, site.settings()):
        remedy = f"link {site.installation().prefix / ENROOT_HOOK} into /etc/enroot/hooks.d/"
    else:
        remedy = "this machine has no enroot, so run `check` on a GPU node"
    findings.warn("layers", f"{danger}; {remedy}")


def _private_dirs(conf: SlurmConf) -> list[str]:
    """The folders of which each job gets an empty one of its own. Slurm 25.11 renamed the plugin."""
    if not any("tmpfs" in conf.get(key) for key in ("JobContainerType", "NamespaceType")):
        return []
    lines = conf.lines_of("job_container.conf") or []
    given = [value for line in lines for key, value in pairs(line) if key == "dirs"]
    return [folder for folders in given or [PRIVATE_DIRS] for folder in folders.split(",") if folder]


def _ledgers(site: Site, settings: Settings, findings: Findings) -> None:
    places = {PurePath(settings.state_dir), PurePath(os.path.realpath(settings.state_dir))}
    for folder in _private_dirs(site.conf) if site.conf else []:
        if any(place.is_relative_to(folder) for place in places):
            findings.fault(
                "layers",
                f"job_container/tmpfs hides state_dir={settings.state_dir} from jobs, so under the driver "
                f"layer each process gets the whole budget; move state_dir out of {folder}",
            )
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
    _missing(settings, findings)
    with findings.about("layers"):
        node = site.find_node(given, settings, ask=False)
        layers = _on_this_node(site, settings, node)
        if node:
            room_for_ledgers(site, settings, node, findings)
        if settings.compute == "share" and layers and "driver" not in layers:
            findings.warn("compute", NO_SLICES)
        if "driver" in layers:
            _ledgers(site, settings, findings)
            _pyxis(site, findings)
