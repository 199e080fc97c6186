"""PyTorch 2.10 and later: a fraction in the allocator settings. Runs on Python 3.6."""

from ..text import quote
from . import alloc_conf
from .alloc_conf import FRACTION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..record import Edits
    from .target import Target

VARIABLE = "PYTORCH_ALLOC_CONF"
# Each hides the ones before it, even when empty. The fraction must never go into these two:
# PyTorch 2.9 and older read them, and die of a key that they do not know.
HIDING = ("PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _read(edits: "Edits", name: str, rewritten: bool) -> "dict[str, str]":
    settings, broken = alloc_conf.parse(edits.get(name) or "")
    if FRACTION in settings and alloc_conf.fraction(settings[FRACTION]) is None:
        broken.append(FRACTION + ":" + settings.pop(FRACTION))
    if broken:
        flaw = quote(broken[0]) if broken[0] else "a stray comma"
        outcome = "it is left out" if rewritten else "PyTorch will refuse it"
        edits.warn(f"{name} has {flaw} where key:value,key:value belongs; {outcome}")
    return settings


def apply(edits: "Edits", target: "Target") -> None:
    hooked = "python" in target.layers  # the hook caps whatever these variables hold
    settings = _read(edits, VARIABLE, True)
    everything = dict(settings)
    for name in HIDING:
        everything.update(_read(edits, name, not hooked))
    if not hooked:
        settings = everything
    if everything.get("backend") == "cudaMallocAsync" and target.layers == ("env",):
        edits.warn("PyTorch's backend:cudaMallocAsync escapes the cap; use backend:native to stay within it")
    if target.expandable_segments and "expandable_segments" not in everything:
        settings["expandable_segments"] = "True"

    own = settings.pop(FRACTION, "")
    fraction = alloc_conf.fraction(own)
    settings[FRACTION] = own if fraction is not None and fraction <= target.cap.fraction else target.cap.text
    if edits.set(VARIABLE, alloc_conf.render(settings)) and not hooked:
        for name in HIDING:
            edits.set(name, None)
