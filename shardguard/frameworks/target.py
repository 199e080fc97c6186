"""An environment that a cap is being written into, and the numbers in the frameworks' variables."""

from ..plan import Cap
from ..record import Edits
from ..sizes import is_count
from ..text import quote

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class Target(Edits):
    def __init__(
        self, env: "dict[str, str]", cap: Cap, layers: "Sequence[str]", expandable_segments: bool = False
    ) -> None:
        super().__init__(env)
        self.cap, self.layers = cap, layers
        self.expandable_segments = expandable_segments
        self.has_hook = "python" in layers  # which caps the framework whatever its variables say
        self.has_guard = "driver" in layers  # which refuses what escapes the framework's own limit

    def set_limit(self, name: str, value: str, parse: "Callable[[str], float | None]") -> None:
        """Sets the variable to `value`, unless the user's own limit there is known to be lower.

        `parse` gives bytes as an int, a fraction of the GPU as a float, 0 for no limit, or None for bad text.
        """
        text = self.env.get(name, "")
        limit = parse(text) if text else 0
        if limit is None:
            self.warn(f"{name}={quote(text)} is not a valid limit; using {value}")
        elif 0 < limit <= (self.cap.fraction if isinstance(limit, float) else self.cap.size or 0):
            return
        elif limit and isinstance(limit, int) and not self.cap.size:
            self.warn(f"{name}={quote(text)} may exceed the share of a GPU of unknown size; using {value}")
        self.set(name, value)

    def describe_change(self, name: str) -> str:
        return f"{name} allows more than the cap" if name in self.env else f"{name} is unset"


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
