"""The private names of torch and Transformers that we use. One that has gone is an error."""

from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any


def _gone(package: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"ray_equal_split does not fit the internals of {package} {version(package)}, which lacks "
        f"{name}; install an older {package}, or a newer ray_equal_split"
    )


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` on each leaf of nested dicts, lists and tuples."""
    try:
        apply = import_module("torch.utils._pytree").tree_map
    except (ImportError, AttributeError) as error:
        raise _gone("torch", "torch.utils._pytree.tree_map") from error
    return apply(function, tree)


def check_hooks(base: type, *names: str) -> None:
    """A method that overrides one which `base` no longer has would silently never be called."""
    for name in names:
        if not hasattr(base, name):
            raise _gone(base.__module__.partition(".")[0], f"{base.__name__}.{name}")
