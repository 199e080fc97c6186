"""The rule of the contract: everything released is still there, with the same value. More may be added."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

RELEASED_DEFAULT = "layers=env,python"
NOTICE = re.compile(r"(report mode)?.*(?:may use|would be held to|(?:job|step) (?:has|would get)) .*")


class Words(str):
    """A line of words, such as a log line. Words with new keys may be added."""


class Growing(list):
    """A list to which entries may be added. A plain list must keep its length."""


def losses(old, new, path=""):
    """What `new` has lost or changed of `old`, one line for each. Dictionaries may gain keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{path}/{key} is gone" for key in old if key not in new]
        return missing + [
            loss for key in old if key in new for loss in losses(old[key], new[key], f"{path}/{key}")
        ]
    if isinstance(old, Growing) and isinstance(new, list):
        rest = iter(new)  # each search goes on after the last match, so the order must hold
        kept = all(any(not losses(entry, other) for other in rest) for entry in old)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for n, pair in enumerate(zip(old, new)) for loss in losses(*pair, f"{path}/{n}")]
    elif isinstance(old, Words) and isinstance(new, str):
        keys = {word.partition("=")[0] for word in old.split()}
        kept = old.split() == [word for word in new.split() if word.partition("=")[0] in keys]
    else:
        kept = (type(old), old) == (type(new), new)
    return [] if kept else [f"{path} was {old!r}, and is {new!r}"]


class Pair(NamedTuple):
    """Two installations, or a cluster of each."""

    released: object
    present: object

    def agree(self, observe):
        """Asserts that `observe` loses nothing from the released to the present one. Gives the former."""
        with ThreadPoolExecutor() as pool:
            old, new = pool.map(observe, self)
        lost = losses(old, new)
        assert not lost, "\n".join(lost)
        return old


def portable(cluster, text):
    """`text` without the paths that differ between two clusters."""
    paths = {"PREFIX": cluster.installation.prefix, "CLUSTER": cluster.folder, "GPUS": cluster.gpus.folder}
    for name, path in paths.items():
        text = text.replace(str(path), name)
    return text


def with_released_default(settings):
    """The default of `layers` has grown, so a line that has none gets the released one."""
    return settings if settings is None or "layers=" in settings else f"{RELEASED_DEFAULT} {settings}"


def as_released(lines):
    """Without what is not promised: the notice's wording, a list of valid values, advice on PYTHONPATH."""
    lines = [line for line in lines if "add to PYTHONPATH instead of replacing it" not in line]
    parts = [part for line in lines for part in re.split("; (?=this site ignores)", line)]
    return [NOTICE.sub(r"\1 notice", part.partition(": expected ")[0]) for part in parts]


def said(cluster, text):
    """shardguard's lines in `text`."""
    return as_released(re.findall(r"shardguard: (.*)", portable(cluster, text)))
