"""Runs a function on a module as soon as it has been imported, leaving no trace in the module."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

Patch = Callable[[ModuleType], None]


class _Loader:
    """Stands in for a module's loader until the module is run."""

    def __init__(self, spec: ModuleSpec, patch: Patch) -> None:
        self._spec, self._patch = spec, patch
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":  # copy and pickle make an instance without __init__
            raise AttributeError(name)
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._patch(module)


class AfterImport:
    """An entry for `sys.meta_path`."""

    def __init__(self, patches: "dict[str, Patch]") -> None:
        self.shardguard_patches = patches
        self._finding: "set[str]" = set()  # another hook like this one may ask us in turn

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> "ModuleSpec | None":
        if name not in self.shardguard_patches or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self.shardguard_patches[name])  # type: ignore[assignment]
        return spec
