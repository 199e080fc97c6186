"""`shardguard setup`."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
from pathlib import Path

from ..errors import SetupError, ShareError
from ..settings import Settings
from ..sizing import setup_sizes
from ..sizing.setup_sizes import Batch
from ..slurm import conf
from ..slurm.plugstack import LONGEST_LINE
from ..slurm.site import Site
from ..usage import accounting
from .build import own_installation
from .exits import FOUND, OK
from .output import Screen, print_json, table

ALIKE = 0.02  # cards of one model differ a little, by their driver and its settings


def _gpu_memory(batches: list[Batch], notes: list[str]) -> dict[str, int]:
    """MiB by type. gpu_memory= overrules each node's own reading, so a type in doubt is left out."""
    sizes = {}
    types = dict.fromkeys(batch.type.lower() for batch in batches)
    for name in types:
        own = [batch.sizes for batch in batches if batch.type.lower() == name]
        found, which = set().union(*own), f"the type {name}" if name else "the GPUs without a type"
        if not all(own):
            why = next(batch.origin for batch in batches if batch.type.lower() == name and not batch.sizes)
            notes.append(
                f"The size of {which} is unknown ({why}). Run this again, or add it to gpu_memory= yourself."
            )
        elif max(found) > min(found) * (1 + ALIKE):
            notes.append(
                f"Cards of {which} differ in size, so it is left out. Give each size a type in gres.conf."
            )
        else:
            sizes[name] = min(found)
    if "" in sizes and len(sizes) < len(types):
        del sizes[""]
        notes.append(
            "The GPUs without a type are left out too, since their size would apply to every other type."
        )
    return sizes


def _line(site: Site, sizes: dict[str, int]) -> str:
    """A line that is there already keeps its plugin and its settings."""
    present = next(iter(site.plugstack.ours), None)
    installation = own_installation()
    if present:
        start = f"{'required' if present.required else 'optional'} {present.plugin}"
    elif installation:
        start = installation.plugstack_line()
    else:
        raise SetupError(
            "this command is no part of an installation; run `make install` or `shardguard build`"
        )
    words = dict(
        word.strip().partition("=")[::2] for word in (present.words if present else ()) if word.strip()
    )
    given = Settings([f"gpu_memory={words.get('gpu_memory', '')}"]).gpu_memory
    entries = [f"{name}:{mib}M".lstrip(":") for name, mib in sizes.items() if not given.get(name)]
    if memory := ",".join(filter(None, (words.get("gpu_memory"), *entries))):
        words["gpu_memory"] = memory
    settings = [f"{key}={value}" for key, value in words.items()]
    Settings(settings)  # raises for a line that the plugin would refuse
    line = " ".join((start, *settings))
    if len(os.fsencode(line)) > LONGEST_LINE:
        raise SetupError(f"the line would be longer than the {LONGEST_LINE} bytes that Slurm reads")
    return line


def _write(site: Site, line: str) -> Path:
    """In place of the present line, or else first, which is before any container plugin."""
    present = next(iter(site.plugstack.ours), None)
    name, _, number = present.where.rpartition(":") if present else (str(site.plugstack.path), "", "")
    path = Path(name).resolve()
    if conf.FETCHED in Path(name).parents or path.parent.name == "conf-cache":  # a configless slurmd's
        raise SetupError("this is a copy of the controller's plugstack.conf; use --write on the controller")
    lines = path.read_bytes().split(b"\n") if path.exists() else [b""]
    if present:
        comment = b"".join(lines[int(number) - 1].partition(b"#")[1:])
        lines[int(number) - 1] = os.fsencode(line) + b" " * bool(comment) + comment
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


def _about_the_cluster(site: Site, batches: list[Batch]) -> list[str]:
    notes = []
    if not site.plugstack.ours:
        notes.append(
            "This line caps shard jobs from their next step. Add mode=report to only watch at first."
        )
    if not any(batch.is_sharded for batch in batches):
        notes.append("No GPU has shards yet. `shardguard usage` tells which jobs would have fitted them.")
    if site.conf and (lacks := accounting.lacks_for_peaks(site.conf, site.timeout)):
        notes.append(f"`shardguard usage` needs --prometheus, or else: {'; '.join(lacks)}.")
    return notes


def _row(batch: Batch) -> list[str]:
    names = ",".join(node.name for node in batch.nodes[:3]) + ",..." * (len(batch.nodes) > 3)
    sizes = ", ".join(f"{size} MiB" for size in sorted(batch.sizes))
    return [batch.type or "-", names, sizes or "?", batch.origin]


def run(args: argparse.Namespace) -> int:
    site = Site(args.plugstack, args.timeout)
    settings = site.settings() if site.plugstack.ours else Settings()
    _line(site, {})  # fails before any job is run
    nodes = site.nodes()
    batches = setup_sizes.batches(nodes)
    if not batches:
        raise ShareError("Slurm lists no GPUs on any node; `sinfo -N -o '%N %G'` shows what it has")
    for batch in batches:
        setup_sizes.measure(batch, site, settings, nodes, not args.no_jobs)
    notes: list[str] = []
    sizes = _gpu_memory(batches, notes)
    status = FOUND if notes else OK
    notes += _about_the_cluster(site, batches)
    line = _line(site, sizes)
    written = _write(site, line) if args.write else None

    if args.json:
        memory = {name: mib << 20 for name, mib in sizes.items()}
        print_json({"line": line, "gpu_memory": memory, "written": written and str(written), "notes": notes})
        return status
    screen = Screen()
    screen.show(table(("GPU", "NODES", ">MEMORY", "FROM"), map(_row, batches)))
    present = site.plugstack.ours
    place = (
        f"in place of {present[0].where}"
        if present
        else f"in {site.plugstack.path}, before any container plugin"
    )
    screen.say()
    screen.say(f"This line is now in {written}:" if written else f"Put this line {place} (--write does):")
    screen.say()
    screen.say(line, "bold")
    screen.say()
    screen.say("Once every node has it, restart slurmd and run `shardguard check`.")
    for note in notes:
        screen.say(note, "yellow")
    return status
