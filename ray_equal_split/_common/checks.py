"""The argument checks that every part shares. Each error names the argument and its value."""

import difflib
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any


def whole_number(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}")
    return operator.index(value)


def true_or_false(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def column_name(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise TypeError(f"{name} must be a name, not {value!r}")
    return value


def column_names(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        raise TypeError(f"{name} takes a list of names, such as [{value!r}]")
    if not isinstance(value, Iterable):
        raise TypeError(f"{name} takes a list of names, not {value!r}")
    return tuple(column_name(f"each of {name}", item) for item in value)


def check_fields(options: Any, check: Callable[..., Any], *names: str, **limits: Any) -> None:
    """Give these fields of a dataclass the values that `check` returns for them.

    A field whose default is None may stay so.
    """
    for name in names:
        value = getattr(options, name)
        if value is not None or getattr(type(options), name, ...) is not None:
            object.__setattr__(options, name, check(name, value, **limits))


def known_options(given: Iterable[str], own: Collection[str], others: Collection[str] = ()) -> None:
    """Refuse keywords that are neither a function's `own` nor `others` that it passes on."""
    known = [*own, *others]
    if unknown := sorted(set(given) - set(known)):
        guess = difflib.get_close_matches(unknown[0], known, 1)
        hint = f"did you mean {guess[0]!r}?" if guess else f"the options are {', '.join(own)}"
        raise TypeError(f"unknown options {unknown}; {hint}")
