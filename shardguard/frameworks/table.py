"""The one list of frameworks. To add one, write a module for its variables, and give it a row here."""

from ..fields import Fields
from ..record import Edits
from . import cupy, jax, julia, paddle, pytorch, tensorflow
from .target import Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class Framework(Fields):
    name: str
    limits: "tuple[str, ...]"  # the variables that cap it
    write_cap: "Callable[[Target], None] | None"  # into those variables
    switches: "dict[str, str]"  # defaults that keep it from taking most of the GPU at once
    own_audit: "Callable[[Target], str | None] | None" = None  # where it gives None, the general one decides

    def apply(self, target: Target) -> None:
        if self.write_cap:
            self.write_cap(target)
        self.avoid_preallocation(target)

    def avoid_preallocation(self, edits: Edits) -> None:
        for name, default in self.switches.items():
            edits.set(name, edits.env.get(name, default))

    def audit(self, target: Target) -> "str | None":
        """What has undone its variables' cap; "" if nothing has, and None if they never held it."""
        cause = self.own_audit(target) if self.own_audit else None
        if cause is not None:
            return cause
        fresh, again = (Target(dict(env), target.cap, target.layers) for env in ({}, target.env))
        self.apply(fresh)
        self.apply(again)
        if not any(name in fresh.env for name in self.limits):
            return None
        # A value that `apply` would keep is within the cap.
        changed = [name for name in self.limits if again.env.get(name) != target.env.get(name)]
        return target.describe_change(changed[0]) if changed else ""


# Those that the `python` layer caps too. hook/__init__.py and hook/site/sitecustomize.py name their modules.
HOOKED = [
    Framework(pytorch.NAME, (pytorch.VARIABLE,), pytorch.write_cap, {}, pytorch.audit),
    Framework(jax.NAME, (jax.OLD, jax.NEW), jax.write_cap, {jax.PREALLOCATE: "false"}, jax.audit),
    Framework(tensorflow.NAME, (), None, {tensorflow.VARIABLE: "true"}),
    Framework(cupy.NAME, (cupy.VARIABLE,), cupy.write_cap, {}),
]
# In the order in which `shardguard explain` names them.
FRAMEWORKS = [
    *HOOKED,
    Framework("CUDA.jl", (julia.VARIABLE,), julia.write_cap, {}),
    Framework("Paddle", (paddle.VARIABLE,), paddle.write_cap, {}),
]
