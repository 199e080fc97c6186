"""The one list of frameworks. To add one, write a module for its variables, and give it a row here."""

from ..record import Edits
from . import cupy, jax, julia, paddle, pytorch, tensorflow
from .target import Target, describe_change

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Framework:
    def __init__(
        self,
        name: str,
        limits: "tuple[str, ...]" = (),
        write_cap: "Callable[[Edits, Target], None] | None" = None,
        switches: "dict[str, str] | None" = None,
        own_audit: "Callable[[dict[str, str], Target], str | None] | None" = None,
    ) -> None:
        self.name = name
        self.limits = limits  # the variables that cap it
        self._write_cap = write_cap  # into those variables
        self.switches = switches or {}  # defaults that keep it from taking most of the GPU as it starts
        self._own_audit = own_audit  # where it gives None, the general audit decides

    def apply(self, edits: Edits, target: Target) -> None:
        if self._write_cap:
            self._write_cap(edits, target)
        self.avoid_preallocation(edits)

    def avoid_preallocation(self, edits: Edits) -> None:
        for name, default in self.switches.items():
            edits.set(name, edits.env.get(name, default))

    def audit(self, env: "dict[str, str]", target: Target) -> "str | None":
        """What has undone its variables' cap; "" if nothing has, and None if they never held it."""
        cause = self._own_audit(env, target) if self._own_audit else None
        if cause is not None:
            return cause
        fresh, again = Edits({}), Edits(dict(env))
        self.apply(fresh, target)
        self.apply(again, target)
        if not any(name in fresh.env for name in self.limits):
            return None
        # A value that `apply` would keep is within the cap.
        changed = [name for name in self.limits if again.get(name) != env.get(name)]
        return describe_change(env, changed[0]) if changed else ""


# Those that the `python` layer caps too. hook/__init__.py and hook/site/sitecustomize.py name their modules.
HOOKED = [
    Framework(pytorch.NAME, (pytorch.VARIABLE,), pytorch.write_cap, own_audit=pytorch.audit),
    Framework(jax.NAME, (jax.OLD, jax.NEW), jax.write_cap, {jax.PREALLOCATE: "false"}, jax.audit),
    Framework(tensorflow.NAME, switches={tensorflow.VARIABLE: "true"}),
    Framework(cupy.NAME, (cupy.VARIABLE,), cupy.write_cap),
]
# In the order in which `shardguard explain` names them.
FRAMEWORKS = [
    *HOOKED,
    Framework("CUDA.jl", (julia.VARIABLE,), julia.write_cap),
    Framework("Paddle", (paddle.VARIABLE,), paddle.write_cap),
]
