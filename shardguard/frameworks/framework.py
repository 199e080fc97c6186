"""What shardguard knows of one framework."""

from ..record import Edits

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from .target import Target


def describe_change(env: "Mapping[str, str]", variable: str) -> str:
    return f"{variable} allows more than the cap" if variable in env else f"{variable} is unset"


class Framework:
    name = ""
    # The variables that cap it, which `shardguard explain` audits.
    limits: "tuple[str, ...]" = ()
    # The other variables that `apply` sets. `os.environ.setdefault` works on these and on the limits.
    switches: "tuple[str, ...]" = ()
    # For the `python` layer: a module of the framework, and the function to call on it once it is imported.
    # The function is named from the top of this package, so that a launch does not import it.
    patches: "Mapping[str, str]" = {}

    def apply(self, edits: Edits, target: "Target") -> None:
        """Writes the cap into the framework's variables."""
        raise NotImplementedError

    def avoid_preallocation(self, edits: Edits) -> None:
        """Keeps it from taking most of the GPU as it starts. `apply` does that too."""

    def audit(self, env: "Mapping[str, str]", target: "Target") -> "str | None":
        """What has undone its variables' cap; "" if nothing has, and None if they never held it."""
        fresh, again = Edits({}), Edits(dict(env))
        self.apply(fresh, target)
        self.apply(again, target)
        if not any(name in fresh.env for name in self.limits):
            return None
        # A value that `apply` would keep is within the cap.
        return next(
            (describe_change(env, name) for name in self.limits if again.get(name) != env.get(name)), ""
        )
