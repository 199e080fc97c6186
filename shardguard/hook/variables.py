"""Keeps shardguard's variables from changing what a script's own use of them means."""

import os

from .. import record
from ..frameworks.table import FRAMEWORKS
from ..frameworks.target import Target
from .caps import current_plan
from .faults import contained

_OWNERS = {name: framework for framework in FRAMEWORKS for name in (*framework.limits, *framework.switches)}


def users(name: str) -> str:
    """The variable as the user has set it; empty if they have not."""
    return record.users_value(os.environ, name, record.written(os.environ)) or ""


def ours(name: str) -> str:
    """The variable if it is still as shardguard wrote it; otherwise empty."""
    value = os.environ.get(name, "")
    return value if value == record.written(os.environ).get(name) else ""


def change_environment(before: "dict[str, str]", after: "dict[str, str]") -> None:
    """Makes these changes to os.environ and no others, since another thread may be setting variables too."""
    os.environ.update((name, value) for name, value in after.items() if before.get(name) != value)
    for name in before.keys() - after.keys():
        del os.environ[name]


def rewrite(names: "list[str]", **defaults: str) -> None:
    """Decides these variables again, from the user's values as they are now and with these defaults."""
    plan = current_plan()
    if not plan:
        return
    before = dict(os.environ)
    entries, env = record.written(before), dict(before)
    for name in names:
        record.take_back(env, name)
    env = {**defaults, **env}
    target = Target(env, plan.smallest_cap(), ["python"])
    for name in names:
        if name in record.SEARCH_PATHS:
            target.prepend(name, entries[name] or "")
        elif name in _OWNERS:
            _OWNERS[name].apply(target)
    change_environment(before, env)


def patch_setdefault() -> None:
    """Makes `os.environ.setdefault` take effect, within the cap, on a variable that only we have set."""
    plain = os._Environ.setdefault

    def setdefault(environ: "os._Environ[str]", key: str, value: str) -> str:
        known = environ is os.environ and (key in _OWNERS or key in record.SEARCH_PATHS)
        if known and isinstance(value, str) and ours(key) and record.WAS + key not in environ:
            with contained(key):
                rewrite([key], **{key: value})
        return plain(environ, key, value)

    os._Environ.setdefault = setdefault  # type: ignore[assignment,method-assign]
