"""A private name that a Ray release has moved becomes an error that says so."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import ray

OLDEST, NEWEST = "2.56.1", "2.61"


@contextlib.contextmanager
def internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        trace: Any = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        if trace.tb_frame.f_globals.get("__package__") != __package__:
            raise  # It came from deeper down, such as the user's datasource.
        raise RuntimeError(
            f"ray_equal_split does not fit the internals of Ray {ray.__version__} ({error}); it is "
            f"tested with Ray {OLDEST} to {NEWEST}: install one of those, or a newer "
            "ray_equal_split"
        ) from error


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
