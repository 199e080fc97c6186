"""Changes to an environment that can be taken back, by a later step or another job.

`SHARDGUARD_WROTE` lists what was written, as `NAME=text` words, or `NAME` for a variable that was unset.
For a search path the text is our entry alone. `SHARDGUARD_WAS_<NAME>` holds the value from before, if there
was one; for a search path, which keeps the user's entries, it is empty and only says that it was set.
The hook loads this module into jobs, so it runs on Python 3.6.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, MutableMapping

WROTE = "SHARDGUARD_WROTE"
WAS = "SHARDGUARD_WAS_"

# Linux and Slurm refuse a `NAME=value` of 128 KiB. This leaves room in the record for the other variables.
LONGEST_VALUE = 120000

# The characters that separate entries in the variables that scripts append to. The first is the one we use.
SEARCH_PATHS = {"PYTHONPATH": ":", "LD_PRELOAD": ": "}
LISTS = {"PYTORCH_ALLOC_CONF": ", ", "APPTAINER_MOUNT": "\n", **SEARCH_PATHS}


def written(env: "Mapping[str, str]") -> "dict[str, str | None]":
    """What shardguard wrote to each variable; None for one that it unset."""
    entries: "dict[str, str | None]" = {}
    for entry in env.get(WROTE, "").split(" "):
        name, equals, text = entry.partition("=")
        if name.isidentifier():
            entries[name] = (
                text.replace("%20", " ").replace("%0A", "\n").replace("%25", "%") if equals else None
            )
    return entries


def _word(name: str, text: "str | None") -> str:
    if text is None:
        return name
    return name + "=" + text.replace("%", "%25").replace(" ", "%20").replace("\n", "%0A")


def _length(text: "str | None") -> int:
    return len((text or "").encode("utf-8", "replace"))


class Edits:
    """Writes to `env`, which holds no earlier record, and keeps the record in it up to date."""

    def __init__(self, env: "MutableMapping[str, str]") -> None:
        self.env = env
        self.warnings: "list[str]" = []
        self.advice: "list[str]" = []  # shown only beside the notice

    def get(self, name: str) -> "str | None":
        return self.env.get(name)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def set(self, name: str, value: "str | None") -> bool:
        """Sets the variable, or unsets it for None. False, with a warning, if it is too long for that."""
        return value == self.get(name) or self._write(name, value, value, self.get(name))

    def set_default(self, name: str, value: str) -> None:
        if name not in self.env:
            self.set(name, value)

    def prepend(self, name: str, entry: str) -> None:
        """Puts `entry` first in a search path. An empty entry would stand for the working directory."""
        before = self.get(name)
        value = entry + ":" + before if before else entry
        if not ((before or "") + ":").startswith(entry + ":"):
            self._write(name, value, entry, None if before is None else "")

    def _write(self, name: str, value: "str | None", ours: "str | None", was: "str | None") -> bool:
        word = _word(name, ours)
        if max(_length(value), _length(was), _length(word)) > LONGEST_VALUE:
            self.warn(f"{name} is longer than {LONGEST_VALUE} bytes, so it is left as it is, without a cap")
            return False
        self.env[WROTE] = self.env[WROTE] + " " + word if WROTE in self.env else word
        _assign(self.env, WAS + name, was)
        _assign(self.env, name, value)
        return True


def _assign(env: "MutableMapping[str, str]", name: str, value: "str | None") -> None:
    if value is None:
        env.pop(name, None)
    else:
        env[name] = value


def _around(value: str, ours: str, separators: str) -> "tuple[str, str] | None":
    """What stands before and after `ours`, where it is whole entries of the list `value`."""
    flat, wanted = (f":{text}:".translate(dict.fromkeys(map(ord, separators), ":")) for text in (value, ours))
    start = flat.find(wanted)
    return None if start < 0 else (value[:start], value[start + len(ours) :])


def users_value(env: "Mapping[str, str]", name: str) -> "str | None":
    """What the variable would hold now had shardguard never written to it; None for unset."""
    return _users_value(env, name, written(env))


def _users_value(env: "Mapping[str, str]", name: str, entries: "Mapping[str, str | None]") -> "str | None":
    value, was = env.get(name), env.get(WAS + name)
    if name not in entries:
        return value
    ours = entries[name]
    if value == ours:
        return was
    around = _around(value, ours, LISTS[name]) if value and ours and name in LISTS else None
    if around is None:
        return value  # the user has replaced it since
    before, after = around
    if name in SEARCH_PATHS:
        # Without an earlier value, `$PYTHONPATH:/x` would have given ":/x", and `/x:$PYTHONPATH` "/x:".
        # `module load`, which prepends, leaves no such empty entry.
        if was is None and not (before and env.get("LOADEDMODULES")):
            return before + after
        return before + after[1:] if after else before[: -1 if was is None else None]
    kept = (text.strip(LISTS[name]) for text in (before, was or "", after))
    return LISTS[name][0].join(filter(None, kept))


def undo(env: "MutableMapping[str, str]") -> None:
    """Takes back what shardguard wrote, keeping what the user has changed or added since."""
    entries = written(env)
    for name in entries:
        _assign(env, name, _users_value(env, name, entries))
    for name in [name for name in env if name == WROTE or name.startswith(WAS)]:
        del env[name]
