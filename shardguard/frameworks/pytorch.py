"""PyTorch 2.10 and later: a fraction in the allocator settings."""

from ..text import quote
from . import alloc_conf
from .alloc_conf import FRACTION
from .target import Target

NAME = "PyTorch"
VARIABLE = "PYTORCH_ALLOC_CONF"
# Each hides the ones before it, even when empty. The fraction must never go into these two:
# PyTorch 2.9 and older read them, and die of a key that they do not know.
HIDING = ("PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def fraction_in(value: str) -> "float | None":
    """The fraction that a value of one of these variables sets, if it sets a valid one."""
    return alloc_conf.fraction(alloc_conf.parse(value)[0].get(FRACTION, ""))


def _read(target: Target, name: str, rewritten: bool) -> "dict[str, str]":
    settings, broken = alloc_conf.parse(target.env.get(name, ""))
    if FRACTION in settings and alloc_conf.fraction(settings[FRACTION]) is None:
        broken.append(FRACTION + ":" + settings.pop(FRACTION))
    if broken:
        flaw = quote(broken[0]) if broken[0] else "a stray comma"
        outcome = "it is left out" if rewritten else "PyTorch will refuse it"
        target.warn(f"{name} has {flaw} where key:value,key:value belongs; {outcome}")
    return settings


def write_cap(target: Target) -> None:
    hooked, cap = target.has_hook, target.cap
    settings = _read(target, VARIABLE, True)
    everything = dict(settings)
    for name in HIDING:
        everything.update(_read(target, name, not hooked))
    if not hooked:
        settings = everything
    if everything.get("backend") == "cudaMallocAsync" and not (hooked or target.has_guard):
        target.warn("PyTorch's backend:cudaMallocAsync escapes the cap; use backend:native to stay within it")
    if target.expandable_segments and "expandable_segments" not in everything:
        settings["expandable_segments"] = "True"

    own = settings.pop(FRACTION, "")
    fraction = alloc_conf.fraction(own)
    settings[FRACTION] = own if fraction is not None and fraction <= cap.fraction else cap.text
    if target.set(VARIABLE, alloc_conf.render(settings)) and not hooked:
        for name in HIDING:
            target.set(name, None)


def audit(target: Target) -> str:
    for name in HIDING:
        if name in target.env:
            return f"{name} hides {VARIABLE}"
    own = fraction_in(target.env.get(VARIABLE, ""))
    return "" if own is not None and own <= target.cap.fraction else target.describe_change(VARIABLE)
