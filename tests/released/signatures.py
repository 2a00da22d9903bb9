"""Checks that the names and calls of a release still work."""

import importlib
import inspect
import operator


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def check_names(module, names):
    found = importlib.import_module(module)
    assert [name for name in names if not hasattr(found, name)] == []


def check_call(path, then):
    module, name = path.split(":")
    now = parameters(operator.attrgetter(name)(importlib.import_module(module)))
    assert [parameter for parameter in then if parameter not in now] == []
    positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    added = [parameter for parameter in now if parameter not in then]
    assert [name for name, kind, default in added if not default and "VAR" not in kind] == []
