"""Changes to an environment that can be taken back, by a later step or another job.

`SHARDGUARD_WROTE` lists what was written, as `NAME=text` words, or `NAME` for a variable that was unset.
For a search path the text is our entry alone. `SHARDGUARD_WAS_<NAME>` holds the value from before, if there
was one. A search path needs none: it keeps the user's entries, and ours is known by its ending.
The hook loads this module into jobs, so it runs on Python 3.6.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

WROTE = "SHARDGUARD_WROTE"
WAS = "SHARDGUARD_WAS_"

# Linux and Slurm refuse a `NAME=value` of 128 KiB. This leaves room for the name, and in the record for ours.
LONGEST_VALUE = 120000

# As in guard/search_paths.c: the characters that separate entries, the ending of ours, and what stands after
# ours where the user's value is set and empty. Python would take an empty entry for the working directory.
SEARCH_PATHS = {
    "PYTHONPATH": (":", "/shardguard/hook/site", "/"),
    "LD_PRELOAD": (": ", "/libshardguard.so", ":"),
}
# The separators of the other variables that scripts append to. The first is the one we use.
LISTS = {"PYTORCH_ALLOC_CONF": ", ", "APPTAINER_MOUNT": "\n"}


def written(env: "Mapping[str, str]") -> "dict[str, str | None]":
    """What shardguard wrote to each variable; None for one that it unset."""
    entries: "dict[str, str | None]" = {}
    for entry in env.get(WROTE, "").split(" "):
        name, equals, text = entry.partition("=")
        text = text.replace("%20", " ").replace("%0A", "\n").replace("%25", "%")
        if name.isidentifier():
            entries[name] = text if equals else None
    return entries


def _length(text: "str | None") -> int:
    return len((text or "").encode("utf-8", "replace"))


class Edits:
    """Writes to `env`, which holds no earlier record, and keeps the record in it up to date."""

    def __init__(self, env: "dict[str, str]") -> None:
        self.env = env
        self.warnings: "list[str]" = []

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def set(self, name: str, value: "str | None") -> bool:
        """Sets the variable, or unsets it for None. False, with a warning, if it is too long for that."""
        return value == self.env.get(name) or self._write(name, value, value, self.env.get(name))

    def prepend(self, name: str, entry: str) -> None:
        """Puts `entry` first in a search path."""
        before = _without_our_entry(name, self.env.get(name))
        rest = "" if before is None else ":" + before if before else SEARCH_PATHS[name][2]
        self._write(name, entry + rest, entry, None)

    def _write(self, name: str, value: "str | None", ours: "str | None", was: "str | None") -> bool:
        word = name
        if ours is not None:
            word += "=" + ours.replace("%", "%25").replace(" ", "%20").replace("\n", "%0A")
        words = self.env[WROTE] + " " + word if WROTE in self.env else word
        is_long = _length(word) > 4096 and _length(words) > LONGEST_VALUE
        if is_long or max(_length(value), _length(was)) > LONGEST_VALUE:
            self.warn(f"{name} is too long to be changed, so it is left as it is, without a cap")
            return False
        self.env[WROTE] = words
        _assign(self.env, WAS + name, was)
        _assign(self.env, name, value)
        return True


def _assign(env: "dict[str, str]", name: str, value: "str | None") -> None:
    if value is None:
        env.pop(name, None)
    else:
        env[name] = value


def _around(value: str, ours: str, separators: str) -> "tuple[str, str] | None":
    """What stands before and after `ours`, where it is whole entries of the list `value`."""
    flat, wanted = (f":{text}:".translate(dict.fromkeys(map(ord, separators), ":")) for text in (value, ours))
    start = flat.find(wanted)
    return None if start < 0 else (value[:start], value[start + len(ours) :])


def _without_our_entry(name: str, value: "str | None", recorded: "str | None" = None) -> "str | None":
    if value is None:
        return None
    separators, ending, after_ours = SEARCH_PATHS[name]
    kept: "list[str]" = []
    start, is_empty = 0, False
    for entry in value.replace(separators[-1], ":").split(":"):
        if entry == recorded or entry.endswith((ending, ending + after_ours)):
            is_empty |= entry.endswith(after_ours)
        else:
            kept.append(value[start - 1 : start] + entry if kept else entry)
        start += len(entry) + 1
    return "".join(kept) if kept or is_empty else None


def preloads_library(env: "Mapping[str, str]") -> bool:
    """Whether LD_PRELOAD has the driver layer's entry."""
    return users_value(env, "LD_PRELOAD", written(env)) != env.get("LD_PRELOAD")


def users_value(env: "Mapping[str, str]", name: str, entries: "Mapping[str, str | None]") -> "str | None":
    """What the variable would hold had shardguard never written its `entries`; None for unset."""
    value, was = env.get(name), env.get(WAS + name)
    ours = entries.get(name)
    # The driver layer converts SHARDGUARD_FRACTION, so what srun passes on is not what was written.
    if name in entries and (value == ours or name == "SHARDGUARD_FRACTION"):
        return was
    if name in SEARCH_PATHS:
        return _without_our_entry(name, value, ours or None)
    around = _around(value, ours, LISTS[name]) if value and ours and name in LISTS else None
    if around is None:
        return value  # the user has replaced it since
    before, after = around
    kept = (text.strip(LISTS[name]) for text in (before, was or "", after))
    return LISTS[name][0].join(filter(None, kept))


def take_back(env: "dict[str, str]", name: str) -> None:
    """Undoes one variable, and keeps the record of the others."""
    _assign(env, name, users_value(env, name, written(env)))
    _assign(env, WAS + name, None)
    words = [word for word in env.get(WROTE, "").split() if word.partition("=")[0] != name]
    _assign(env, WROTE, " ".join(words) or None)


def undo(env: "dict[str, str]") -> None:
    """Takes back what shardguard wrote, keeping what the user has changed or added since.

    Our entries in the search paths go even where a script has lost the record.
    """
    entries = written(env)
    for name in {*entries, *SEARCH_PATHS}:
        _assign(env, name, users_value(env, name, entries))
    for name in [name for name in env if name == WROTE or name.startswith(WAS)]:
        del env[name]
