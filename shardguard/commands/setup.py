"""`shardguard setup`."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
from pathlib import Path

from ..errors import SetupError, ShareError
from ..installation import Installation
from ..settings import Settings
from ..sizing import setup_sizes
from ..sizing.setup_sizes import ALIKE, Batch
from ..slurm import conf
from ..slurm.plugstack import LONGEST_LINE, Line
from ..slurm.site import Site
from ..text import listed
from ..usage import accounting
from .build import own_installation
from .exits import FOUND, OK
from .output import Screen, print_json, table

EFFECTS = {
    "enforce": "This line ENFORCES: it caps shard jobs from their next step. To only watch, add --report.",
    "report": "This line caps nothing: it only reports. To enforce, remove mode=report.",
}


def _gpu_memory(batches: list[Batch], notes: list[str]) -> dict[str, int]:
    """MiB by type. gpu_memory= overrules each node's own reading, so a type in doubt is left out."""
    sizes = {}
    types = dict.fromkeys(batch.type.lower() for batch in batches)
    for name in types:
        own = [batch for batch in batches if batch.type.lower() == name]
        found = [size for batch in own for size in batch.sizes]
        which = f"the type {name}" if name else "the GPUs without a type"
        if why := next((batch.origin for batch in own if not batch.sizes), ""):
            notes.append(f"The size of {which} is unknown ({why}). Run this again, or add it to gpu_memory=.")
        elif any(batch.origin == setup_sizes.OVERSTATED for batch in own):
            notes.append(f"A card of {which} has only {min(found)} MiB. Lower gpu_memory= to that.")
        elif max(found) > min(found) * (1 + ALIKE):
            notes.append(f"Cards of {which} differ in size, so it is left out. Give each size its own Type=.")
        else:
            sizes[name] = min(found)
    if "" in sizes and len(sizes) < len(types):
        del sizes[""]
        notes.append("The GPUs without a type are left out too, since their size would apply to every type.")
    return sizes


def _present(site: Site) -> Line | None:
    """A line that Slurm ignores may be meant as the plugin's, whose settings a second line would overrule."""
    for ignored in sorted(site.plugstack.ignored, key=lambda ignored: not ignored.is_ours):
        raise SetupError(f"{ignored}. Correct that line first")
    return next(iter(site.plugstack.ours), None)


def _start(present: Line | None) -> str:
    """The first two words of the line."""
    if present:
        return f"{'required' if present.required else 'optional'} {present.plugin}"
    if installation := own_installation():
        return installation.plugstack_line()
    raise SetupError("this command is no part of an installation; run `make install` or `shardguard build`")


def _line(start: str, words: list[str], sizes: dict[str, int], layouts: str) -> str:
    """With the present line's `words`, these further sizes, and these layouts in place of its own."""
    values = dict(word.strip().partition("=")[::2] for word in words if word.strip())
    entries = [f"{name}:{mib}M" if name else f"{mib}M" for name, mib in sizes.items()]
    if memory := ",".join(filter(None, (values.get("gpu_memory"), *entries))):
        values["gpu_memory"] = memory
    values.pop("shard_layouts", None)
    if layouts:
        values["shard_layouts"] = layouts
    settings = [f"{key}={value}" for key, value in values.items()]
    Settings(settings)  # raises for a line that the plugin would refuse
    line = " ".join((start, *settings))
    if len(os.fsencode(line)) > LONGEST_LINE:
        raise SetupError(f"the line would be longer than the {LONGEST_LINE} bytes that Slurm reads")
    return line


def _write(site: Site, present: Line | None, line: str) -> Path:
    """In place of the present line, or else first, which is before any container plugin."""
    name, _, number = present.where.rpartition(":") if present else (str(site.plugstack.path), "", "")
    path = Path(name).resolve()
    if conf.FETCHED in Path(name).parents or path.parent.name == "conf-cache":  # a configless slurmd's
        raise SetupError("this is a copy of the controller's plugstack.conf; use --write on the controller")
    if path == Installation(path.parent.parent.parent).conf:
        raise SetupError(f"an upgrade would reset {path}; give Slurm a copy of that file, and run this again")
    site.reread()  # the jobs that found the sizes may have taken minutes
    if _present(site) != present:
        raise SetupError(f"{site.plugstack.path} has changed meanwhile; run this again")
    lines = path.read_bytes().split(b"\n") if path.exists() else [b""]
    if present:
        comment = b"".join(lines[int(number) - 1].partition(b"#")[1:])
        lines[int(number) - 1] = os.fsencode(line) + (b" " + comment if comment else b"")
    else:
        lines.insert(0, os.fsencode(line))
    draft = path.with_name(f".{path.name}.new")  # a job that starts meanwhile reads one file or the other
    try:
        with open(draft, "xb") as file:
            file.write(b"\n".join(lines))
        draft.chmod(0o644)
        if path.exists():
            shutil.copymode(path, draft)
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise SetupError(f"cannot write {path}: {error.strerror}; add this line yourself:\n{line}") from None
    return path


def _row(batch: Batch) -> list[str]:
    sizes = ", ".join(f"{size} MiB" for size in sorted(batch.sizes))
    return [batch.type or "-", listed(batch.nodes, 3), sizes or "?", batch.origin]


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    present = _present(site)
    start, words = _start(present), present.words if present else []
    if args.report:
        words = [*(word for word in words if not word.startswith("mode=")), "mode=report"]
    settings, nodes = Settings(words), site.nodes()
    batches = setup_sizes.measure(site, settings, nodes, not args.no_jobs)
    if not batches:
        raise ShareError("Slurm lists no GPUs on any node; `sinfo -N -o '%N %G'` shows what it has")
    notes: list[str] = []
    sizes = _gpu_memory(batches, notes)
    layouts = setup_sizes.shard_layouts(site, settings, nodes, notes)
    status = FOUND if notes else OK
    notes.append(EFFECTS[settings.mode])
    if not any("shard:" in node.gres for node in nodes):
        notes.append("No GPU has shards yet. `shardguard usage` tells which jobs would have fitted them.")
    if site.conf and (lacks := accounting.lacks_for_samples(site.conf, site.timeout)):
        notes.append(f"For whole-GPU jobs, `shardguard usage` needs --prometheus, or: {'; '.join(lacks)}.")
    new_sizes = {name: mib for name, mib in sizes.items() if not settings.gpu_memory.get(name)}
    line = _line(start, words, new_sizes, layouts)
    written = _write(site, present, line) if args.write else None

    if args.json:
        memory = {name: mib << 20 for name, mib in sizes.items()}
        print_json({"line": line, "gpu_memory": memory, "written": written and str(written), "notes": notes})
        return status
    place = f"place of {present.where}" if present else f"{site.plugstack.path}, before any container plugin"
    screen = Screen()
    screen.show(table(("GPU", "NODES", ">MEMORY", "FROM"), map(_row, batches)))
    screen.say()
    screen.say(f"This line is now in {written}:" if written else f"Put this line in {place} (--write does):")
    screen.say()
    screen.say(line, "bold")
    screen.say()
    for note in notes:
        screen.say(note, "yellow")
    screen.say("Once every node has it, restart slurmd. Then run:")
    screen.say("shardguard check" + (" && shardguard check --job" if "driver" in settings.layers else ""))
    return status
