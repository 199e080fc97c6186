"""A dataclass for the launch and the hook, which cannot import `dataclasses`. It runs on Python 3.6."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform() -> object:
        return lambda kind: kind


@dataclass_transform()
class Fields:
    """A subclass's annotated names are its constructor's parameters. mypy checks the calls."""

    _defaults: "dict[str, object]"

    def __init_subclass__(cls) -> None:
        own = {name: getattr(cls, name, None) for name in cls.__annotations__}
        cls._defaults = {**getattr(cls, "_defaults", {}), **own}

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(self._defaults, **dict(zip(self._defaults, values)), **named)

    def changed(self, **fields: object) -> "Self":
        """A copy with these fields replaced."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **fields)
        return copy
