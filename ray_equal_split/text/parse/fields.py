"""A row or a message, read under the names that we know. It records which fields have been used."""

from typing import Any

from .names import Names
from .values import is_empty, is_missing


class Fields:
    """The values of one row, message or part, under our names.

    The parser takes each value that it uses, so whatever remains here was not used.
    """

    def __init__(self, given: dict[str, Any], names: Names) -> None:
        self.given = {name: value for name, value in given.items() if not is_missing(value)}
        self.spelling = names.match(self.given)  # The given name for each of ours.
        self.taken: set[str] = set()
        self._names = names

    def __contains__(self, name: str) -> bool:
        return name in self.spelling

    def peek(self, name: str) -> Any:
        """The value under one of our names, or None."""
        return self.given[self.spelling[name]] if name in self.spelling else None

    def take(self, name: str) -> Any:
        if name in self.spelling:
            self.taken.add(self.spelling[name])
        return self.peek(name)

    def rest(self) -> dict[str, Any]:
        """All that was neither taken nor ignored, under its given name."""
        return {
            name: value
            for name, value in self.given.items()
            if name not in self.taken and not self._names.is_ignored(name)
        }

    def left_over(self) -> dict[str, Any]:
        """Of the `rest`, what holds something."""
        return {name: value for name, value in self.rest().items() if not is_empty(value)}
