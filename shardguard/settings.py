"""The `key=value` words of the plugstack line. Each setting is declared once, in `Settings`."""

from __future__ import annotations

from .errors import SettingError
from .fields import Fields
from .sizes import is_count, is_decimal, parse_size
from .text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable
    from typing import TypeVar

    T = TypeVar("T")

# Each is a module in layers/. They are applied in this order.
LAYERS = ("env", "python", "driver", "view")
NEEDED_LAYER = {"view": "driver"}
WITHOUT_LIBRARY = ("env", "python")  # these preload nothing, and cap each process by itself
LONGEST_TIMEOUT = 3600  # as in spank/config.c


class ByType(Fields):
    """A number for every GPU, or one for each of some GPU types."""

    every: int
    types: dict[str, int]

    def get(self, gpu_type: str) -> int:
        """0 where it is not given. Like Slurm, this ignores the case of a type."""
        return self.types.get(gpu_type.lower(), self.every)


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("expected " + " or ".join(choices))
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("yes", "true", "on", "1", "no", "false", "off", "0"):
        raise ValueError("expected yes or no")
    return text.lower() in ("yes", "true", "on", "1")


def _names(text: str) -> tuple[str, ...]:
    if any(mark in text for mark in "\"'=;"):
        raise ValueError("expected names with commas between them, and no quotes")
    return tuple(filter(None, text.split(",")))


def choose_layers(names: Collection[str]) -> tuple[str, ...]:
    """The layers in their order. Raises ValueError for a choice that cannot work."""
    if not names or not set(names) <= set(LAYERS):
        raise ValueError("expected one or more of " + ",".join(LAYERS))
    for layer, needed in NEEDED_LAYER.items():
        if layer in names and needed not in names:
            raise ValueError(f"the layer {layer} needs the layer {needed}")
    return tuple(layer for layer in LAYERS if layer in names)


def _layers(text: str) -> tuple[str, ...]:
    return choose_layers(_names(text.lower()))


def _count(text: str) -> int:
    if not is_count(text) or int(text) >= 1 << 32:
        raise ValueError("expected a whole number")
    return int(text)


def _by_type(parse_one: Callable[[str], int]) -> Callable[[str], ByType]:
    """'80G', 'a100:80G,t4:16G', or 't4:16G,80G' for 80G on every other type."""

    def parse(text: str) -> ByType:
        values: dict[str, int] = {}
        for entry in filter(None, text.split(",")):
            gpu_type, _, value = entry.lower().rpartition(":")
            if gpu_type in values:
                raise ValueError(f"it has two values for {quote(gpu_type) if gpu_type else 'every GPU'}")
            values[gpu_type] = parse_one(value)
            if not values[gpu_type]:
                raise ValueError("expected more than 0")
        return ByType(values.pop("", 0), values)

    return parse


def _layouts(text: str) -> list[tuple[str, tuple[int, ...]]]:
    entries = (entry.lower().rpartition(":") for entry in text.split(",") if entry)
    return [(gpu_type, tuple(map(_count, counts.split("+")))) for gpu_type, _, counts in entries]


def _seconds(text: str) -> float:
    if not is_decimal(text) or not 0 < float(text) <= LONGEST_TIMEOUT:
        raise ValueError(f"expected seconds, above 0 and at most {LONGEST_TIMEOUT}")
    return float(text)


def _folder(text: str) -> str:
    if not text.startswith("/") or not text.strip("/") or len(text.encode("utf-8", "replace")) > 1024:
        raise ValueError("expected the absolute path of a folder of its own, of at most 1024 bytes")
    return text.rstrip("/")


class Declared(Fields):
    default: str
    parse: Callable[[str], object]
    help: str


def _setting(default: str, parse: Callable[[str], T], help: str) -> T:
    """On the class this is the declaration. An instance hides it with the value, whose type this gives."""
    return Declared(default, parse, help)  # type: ignore[return-value]


class Settings:
    mode = _setting(
        "enforce",
        _choice("enforce", "report"),
        "`report` logs and tells what the cap would be, and caps only jobs with `--shardguard=on`.",
    )
    layers = _setting(
        ",".join(LAYERS), _layers, "Any of `env`, `python`, `driver` and `view`, which needs `driver`."
    )
    compute = _setting(
        "off", _choice("off", "share"), "`share` divides a busy GPU's time by shards. It needs `driver`."
    )
    partitions = _setting("", _names, "Enforce only on these partitions, and only log elsewhere. Empty: all.")
    exempt_partitions = _setting("", _names, "Only log on these partitions.")
    exempt_users = _setting("", _names, "Users, by name or uid, whose jobs are never capped.")
    exempt_accounts = _setting(
        "", _names, "Accounts whose jobs are never capped. Name their sub-accounts too."
    )
    exempt_qos = _setting("", _names, "Jobs with one of these QOS are never capped.")
    allow_off = _setting("yes", _switch, "`no` ignores an opt-out, and says so.")
    headroom = _setting("512M", parse_size, "Kept back from each process for its CUDA context. May be `0`.")
    gpu_memory = _setting(
        "", _by_type(parse_size), "`80G`, or by type: `a100:80G,t4:16G`. Empty: from the inventory."
    )
    shards_per_gpu = _setting("", _by_type(_count), "`8`, or by type: `a100:8,t4:2`. Empty: from Slurm.")
    shard_layouts = _setting(
        "", _layouts, "Each GPU's shards on each kind of node: `a100:8+2,a100:4+4+0+0`. `setup` writes it."
    )
    expandable_segments = _setting(
        "no", _switch, "`yes` turns on PyTorch's `expandable_segments` where the user has not set it."
    )
    on_error = _setting(
        "run",
        _choice("run", "fail"),
        "After a fault of shardguard's own, `run` starts the task anyway and `fail` makes it exit 1.",
    )
    timeout = _setting("5", _seconds, "Seconds for the whole policy.")
    quiet = _setting("no", _switch, "`yes` drops the user's notice and receipt.")
    note = _setting("yes", _switch, "`no` keeps jobs' accounts out of `SystemComment` in Slurm's accounting.")
    state_dir = _setting(
        "/run/shardguard", _folder, "Holds the inventory, job records and ledgers. Made on demand."
    )

    def __init__(self, words: Iterable[str] = ()) -> None:
        """Raises SettingError, naming the word, for an unknown key or a bad value."""
        given: dict[str, str] = {}
        for word in filter(None, map(str.strip, words)):
            key, equals, value = word.partition("=")
            if key not in DECLARED:
                raise SettingError(f"unknown setting {quote(key)} in plugstack.conf{_suggestion(key)}")
            if not equals:
                raise SettingError(f"the setting {key} in plugstack.conf has no value; write {key}=VALUE")
            if given.setdefault(key, value) != value:
                raise SettingError(f"the setting {key} is given twice in plugstack.conf; keep one")
        for key, declared in DECLARED.items():
            value = given.get(key, declared.default)
            try:
                setattr(self, key, declared.parse(value))
            except ValueError as error:
                raise SettingError(f"bad setting {key}={quote(value)} in plugstack.conf: {error}") from None

    def enforces_on(self, partition: str) -> bool:
        return partition not in self.exempt_partitions and partition in (self.partitions or (partition,))


DECLARED = {key: value for key, value in vars(Settings).items() if isinstance(value, Declared)}


def _suggestion(key: str) -> str:
    import difflib  # too slow to import for a launch that goes well

    nearest = difflib.get_close_matches(key[:40].lower(), DECLARED, 1)
    return f"; did you mean {nearest[0]}?" if nearest else "; settings are key=value, with no spaces"
