"""What a framework's module is asked to write, and the rule for a limit that the user has set too."""

from ..plan import Cap
from ..record import Edits
from ..sizes import is_count
from ..text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class Target:
    def __init__(self, cap: Cap, layers: "Sequence[str]", expandable_segments: bool = False) -> None:
        self.cap = cap
        self.expandable_segments = expandable_segments
        self.has_hook = "python" in layers  # which caps the framework whatever its variables say
        self.has_guard = "driver" in layers  # which refuses what escapes the framework's own limit


def number(text: str) -> "float | None":
    """A finite number that is not negative."""
    try:
        value = float(text) if len(text) < 64 else -1
    except ValueError:
        return None
    return value if 0 <= value < 1e30 else None


def percentage(text: str) -> "float | None":
    """'12.5%' gives 0.125."""
    value = number(text[:-1]) if text.endswith("%") else None
    return value / 100 if value is not None and value <= 100 else None


def whole_number(text: str) -> "int | None":
    return int(text.strip()) if is_count(text.strip()) else None


def set_limit(edits: Edits, name: str, value: str, cap: Cap, parse: "Callable[[str], float | None]") -> None:
    """Sets the variable to `value`, unless the user's own limit there is known to be lower.

    `parse` gives bytes as an int, a fraction of the GPU as a float, 0 for no limit, and None for bad text.
    """
    text = edits.get(name) or ""
    limit = parse(text) if text else 0
    if limit is None:
        edits.warn(f"{name}={quote(text)} is not a valid limit; using {value}")
    elif 0 < limit <= (cap.fraction if isinstance(limit, float) else cap.size or 0):
        return
    elif limit and isinstance(limit, int) and not cap.size:
        edits.warn(f"{name}={quote(text)} may exceed the share of a GPU of unknown size; using {value}")
    edits.set(name, value)


def describe_change(env: "dict[str, str]", variable: str) -> str:
    return f"{variable} allows more than the cap" if variable in env else f"{variable} is unset"
