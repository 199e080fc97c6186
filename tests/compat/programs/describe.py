"""describe.py PACKAGES MODULE:NAME...: JSON with the parameters of each name that exists."""

import functools
import importlib
import inspect
import json
import sys

sys.path.insert(0, sys.argv[1])


def describe(parameter):
    default = parameter.default
    plain = default is None or isinstance(default, (str, int, float))
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return {
        "name": parameter.name,
        "kind": parameter.kind.name,
        "required": default is parameter.empty and not variadic,
        "default": default if plain else None,
    }


found = {}
for name in sys.argv[2:]:
    module, _, path = name.partition(":")
    try:
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        continue
    has_signature = inspect.isroutine(value) or inspect.isfunction(getattr(value, "__init__", None))
    found[name] = {
        "parameters": list(map(describe, inspect.signature(value).parameters.values()))
        if callable(value) and has_signature
        else [],
        "bases": [base.__name__ for base in value.__mro__] if inspect.isclass(value) else [],
    }
print(json.dumps(found))
