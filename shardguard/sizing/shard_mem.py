"""`--shard-mem=SIZE`. spank/private.c runs this for srun, sbatch and salloc.

Its input and its output are names and values, with NULs between them. It reads the command's options, a
`word` for each of the plugstack line's, and last the `listing` of the nodes. To the descriptor `answer` it
writes the options to change, where an empty value drops one, and last the variable ASKED. Or else it says on
standard error why there is no request.
"""

from __future__ import annotations

import gc
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .. import option
from ..errors import ShardguardError, ShareError
from ..settings import Settings
from ..sizes import is_count, parse_size
from ..slurm import gres, hostlist, listing, scontrol
from ..slurm.site import Site
from ..slurm.variables import ASKED
from ..text import plain, quote
from . import asking
from .kinds import Kind, kinds

TIMEOUT = 60  # seconds; under its rate limit, Slurm makes a client wait
RIVALS = ("gres", "tres-per-task", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
PREFIX = re.compile(r"^gres[:/]")  # Slurm puts it before each entry, with ':' until 23.02
GPU_ENTRY = re.compile(r"(gres[:/])?(shard|gpu|mps|none)($|[:=])", re.IGNORECASE)


def _size(text: str) -> int:
    try:
        if size := parse_size(text):
            return size
    except ValueError as error:
        raise ShareError(f"{error}, not {quote(text)}") from None
    raise ShareError("expected a size above 0")


def _is_typed(flag: str, command_line: Sequence[str]) -> bool:
    """Slurm takes any unique beginning of a flag, and does not record which came from a script."""
    names = [word.partition("=")[0] for word in command_line]
    is_short = flag == "gpus" and any(name.startswith("-G") for name in names)
    return is_short or any(len(name) > 4 and f"--{flag}".startswith(name) for name in names)


def _without_gpus(given: Mapping[str, str], command_line: Sequence[str]) -> dict[str, str] | None:
    """The other options that ask for GPUs, with what is left of each. None where one of them wins.

    The command line beats the script and the environment. A count of 0, as from submitit, asks for nothing.
    """
    left, clashes = {}, {}
    for flag in filter(given.get, RIVALS):
        entries = [PREFIX.sub("", entry) if flag == "gres" else entry for entry in given[flag].split(",")]
        gpus = [entry for entry in entries if flag.startswith("gpus") or GPU_ENTRY.match(entry)]
        left[flag] = ",".join(entry for entry in entries if entry not in gpus)
        if wanted := [entry for entry in gpus if not re.search("(^|[:=])0$", entry)]:
            clashes[flag] = wanted[0]
    if any("per-task" in flag for flag in clashes):  # Slurm has already derived a binding from it
        left = {"tres-per-task": "", **left, "tres-bind": ""}
    typed = [flag for flag in clashes if _is_typed(flag, command_line)]
    if clashes and bool(typed) == _is_typed("shard-mem", command_line):
        flag = (typed or list(clashes))[0]
        other = quote(f"--{flag}={clashes[flag]}")
        raise ShareError(f"it chooses the job's shards, so it cannot go with {other}; drop one")
    return None if typed else left


def _has_features(node: listing.Node, constraint: str) -> bool:
    """For 'a&b' and 'a|b'. Any node may serve a constraint with counts or brackets."""
    if re.fullmatch(r"[\w.=-]+([&,][\w.=-]+)*", constraint):
        return set(re.split("[&,]", constraint)) <= set(node.features.split(","))
    if re.fullmatch(r"[\w.=|-]+", constraint):
        return bool(set(constraint.split("|")) & set(node.features.split(",")))
    return True


def _for_job(site: Site, given: Mapping[str, str], need: asking.Need) -> list[asking.Offer]:
    reserved, its_partitions = scontrol.reservations(given.get("reservation", ""), site.timeout)
    partitions = [name for name in given.get("partition", "").split(",") if name] or its_partitions
    nodes = asking.in_partitions(listing.parse_nodes(given["listing"]), partitions, given.get("default", ""))
    named = hostlist.expand(given.get("nodelist", ""))
    # Slurm adds nodes to those of --nodelist, if the job asks for more nodes or has tasks for them.
    most = given.get("nodes", "").rpartition("-")[2] or given.get("ntasks", "1")
    is_confined = named and is_count(most) and int(most) <= len(named)
    allowed = set(named if is_confined else (node.name for node in nodes))
    allowed -= set(hostlist.expand(given.get("exclude", "")))
    nodes = [node for node in nodes if node.name in allowed]
    if constraint := given.get("constraint"):  # Slurm first tries --prefer in its place
        either = {constraint, given.get("prefer") or constraint}
        nodes = [node for node in nodes if any(_has_features(node, one) for one in either)]
    if found := kinds(site, need.settings, nodes):
        least = given.get("nodes", "").partition("-")[0]
        return asking.for_job(found, need, named or reserved, int(least) if is_count(least) else 1)
    raise ShareError("none of the nodes that this job can get has shards; `shardguard fit SIZE` lists some")


def _for_step(site: Site, given: Mapping[str, str], need: asking.Need) -> asking.Offer:
    parts = scontrol.by_node(int(given["jobid"]), site.timeout)
    groups = hostlist.expand(f"[{given.get('het-group') or 0}]")
    parts = [part for n, part in enumerate(parts) if str(n) in groups] or parts[:1]
    names = {name for part in parts for name in part}
    nodes = [node for node in listing.parse_nodes(given["listing"]) if node.name in names]
    found = kinds(site, need.settings, nodes)
    held: list[tuple[Kind, int]] = []
    for node, job in (pair for part in parts for pair in part.items()):
        for shards in gres.job_shards(job.detail).values():
            here = [kind for kind in found if node in kind.nodes]
            alike = [k for k in here if shards.type in ("", k.type) and shards.total in (0, k.shards)]
            held += [(kind, shards.held) for kind in alike or here]
    if not held:
        raise ShareError(f"a step can have only its job's shards, and job {given['jobid']} has none")
    return asking.for_step(held, need)


def _choice(offers: Sequence[asking.Offer], spans: bool) -> str:
    """Tells of the types of GPU that would do too, but on which the first offer cannot land."""
    best, reached = offers[0], {kind.type for kind in offers[0].kinds}
    others = [one for one in offers if one.request != asking.ANY_TYPE and one.kinds[0].type not in reached]
    flags = " or ".join(one.flag(spans) for one in others)
    return flags and f"--shard-mem chose {best.flag(spans)}; for another type of GPU, use {flags} instead"


def answer(given: Mapping[str, str], words: Sequence[str], command_line: Sequence[str]) -> dict[str, str]:
    size, changes = _size(given["size"]), _without_gpus(given, command_line)
    if changes is None:
        return {ASKED: ""}
    request = option.parse(given["option"] or os.environ.get(option.TWIN, "")) or option.Request()
    need = asking.Need(size, request.procs or 1, Settings(words))
    site = Site(None, TIMEOUT)
    cluster = given.get("clusters") or given.get("cluster")
    if cluster and site.conf and cluster.lower() != site.conf.get("ClusterName").lower():
        raise ShareError(
            f"it knows only this cluster's GPUs, not those of {quote(cluster)}; use --gres=shard:N"
        )
    is_step = is_count(given.get("jobid", ""))
    offers = [_for_step(site, given, need)] if is_step else _for_job(site, given, need)
    spans = asking.may_span(site) and not is_step
    if (choice := _choice(offers, spans)) and not (request.quiet or "quiet" in given):
        print(f"shardguard: {plain(choice)}", file=sys.stderr)
    flag, _, value = offers[0].flag(spans)[2:].partition("=")
    changes[flag] = ",".join(filter(None, (changes.get(flag), value)))
    if flag != "gres" and not {"ntasks", "ntasks-per-node"} & given.keys():  # Slurm wants its default said
        named = hostlist.expand(given.get("nodelist", ""))
        changes["ntasks"] = given.get("nodes", "").partition("-")[0] or str(len(named) or 1)
    return {**changes, ASKED: f"{size},{need.procs},{offers[0].shards}"}


def main() -> None:
    gc.disable()  # the user is waiting; this and `_exit` spare passes over thousands of nodes
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every command seems to succeed
    fields = os.fsdecode(sys.stdin.buffer.read()).split("\0")
    pairs = list(zip(fields[::2], fields[1::2]))
    given = dict(pairs)
    if "listing" not in given:  # the command has given up, and said why
        return
    try:
        # Under cron and in portals, PATH lacks Slurm's commands. They are beside the one that started this.
        caller = Path(f"/proc/{os.getppid()}")
        os.environ["PATH"] = f"{(caller / 'exe').resolve().parent}:{os.environ.get('PATH', os.defpath)}"
        command_line = os.fsdecode((caller / "cmdline").read_bytes()).split("\0")
        changes = answer(given, [value for name, value in pairs if name == "word"], command_line)
    except (ShardguardError, OSError) as error:
        sys.exit(f"shardguard: --shard-mem is refused: {plain(str(error))}")
    text = "".join(f"{name}\0{value}\0" for name, value in changes.items())
    os.pwrite(int(given["answer"]), os.fsencode(text), 0)
    os._exit(0)
