"""What happens when a Ray release has moved one of the private names that we use.

Each is looked up when it is first needed, so a name that has gone affects only what uses it. Work
that a right result needs runs under `internals`, and fails with an error that names the cause.
Work that only helps runs under `advice`, and is switched off with one warning.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import ray

from .._common.warn import warn

P = ParamSpec("P")
T = TypeVar("T")

OLDEST, NEWEST = "2.56.1", "2.61"

_switched_off: set[str] = set()


class Misfit(RuntimeError):
    """The installed Ray lacks a private name that we use."""


@contextlib.contextmanager
def internals() -> Iterator[None]:
    """Turns a missing name into a `Misfit`. It works as a block, and as a decorator."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        trace: Any = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        if trace.tb_frame.f_globals.get("__package__") != __package__:
            raise  # It came from deeper down, such as the user's datasource.
        raise Misfit(
            f"ray_equal_split does not fit the internals of Ray {ray.__version__} ({error}); it is "
            f"tested with Ray {OLDEST} to {NEWEST}: install one of those, or a newer "
            "ray_equal_split"
        ) from error


def advice(feature: str) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
    """Marks a function that a job can do without. Once Ray does not fit it, it returns None."""

    def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T | None:
            try:
                with internals():
                    return None if feature in _switched_off else function(*args, **kwargs)
            except Misfit as error:
                _switched_off.add(feature)
                warn(f"going on without {feature}, since {error}")
                return None

        return call

    return decorate


@internals()
def replace_attribute(owner: Any, name: str, value: Any) -> Any:
    """Set an attribute that must exist, or nothing would ever read it. Returns the old value."""
    old = getattr(owner, name)
    setattr(owner, name, value)
    return old


@internals()
def newer_attribute(owner: Any, name: str) -> Any:
    """An attribute that the newest tested Ray has. Only an older Ray may lack it, giving None."""
    if _release(ray.__version__) < _release(NEWEST):
        return getattr(owner, name, None)
    return getattr(owner, name)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
