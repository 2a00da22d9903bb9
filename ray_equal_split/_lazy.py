"""Names that a module imports only when they are first used."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_names(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. A name's home is `path`, or `path:name` if it has another."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        path, _, other = homes[name].partition(":")
        return getattr(import_module(f"{__package__}.{path}"), other or name)

    return find
