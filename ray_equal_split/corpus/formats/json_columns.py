"""Turns parsed JSON values into columns: typed where that is exact, and otherwise as written."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ..._common.arrow import JSON
from .base import Wanted
from .json_types import exact_type, kinds_of
from .text import NOT_UTF8
from .types import RowError, as_json

_KEY = re.compile(r'\s*[{,]\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*:\s*')
_decode = json.JSONDecoder().raw_decode


class Row(NamedTuple):
    """One row of a text file as Python values, with the line on which it starts."""

    line: int
    values: dict[str, Any]
    text: str = ""  # The JSON that it was parsed from.
    damage: str = ""  # What is wrong with it, if it is a placeholder.


def is_spelled(wanted: Wanted, schema: pa.Schema, name: str, kinds: set[type]) -> bool:
    """Whether a column with values of these kinds must stay the text that the file holds."""
    if kinds & {list, dict}:
        return wanted.is_as_written(name) or name in wanted.verbatim
    if wanted.rough or kinds <= {str}:
        return False
    in_source = schema.field(name).type if schema.get_field_index(name) >= 0 else pa.null()
    is_whole = kinds == {int} and pa.types.is_integer(in_source)
    return in_source == pa.string() or (wanted.is_as_written(name) and not is_whole)


class Columns:
    """The columns of some rows. `schema` is that of their whole source, as far as it is known.

    Attributes:
        any_spelled: Whether some column so far has the file's text in place of its values.
    """

    def __init__(self, rows: Sequence[Row], wanted: Wanted, schema: pa.Schema) -> None:
        self._rows, self._wanted, self._schema = rows, wanted, schema
        self.any_spelled = False

    def get(self, name: str) -> pa.Array:
        values = [row.values.get(name) for row in self._rows]
        if name == self._wanted.tokens and any(isinstance(value, list) for value in values):
            _check_ids(name, values)
        try:
            return self._array(name, values)
        except UnicodeEncodeError:
            return self._not_unicode(name, values)

    def _array(self, name: str, values: list[Any]) -> pa.Array:
        wanted, kinds = self._wanted, kinds_of(values)
        if not is_spelled(wanted, self._schema, name, kinds):
            kind = exact_type(values, spare_keys=not wanted.rules.limits_keys)
            if kind is not None:
                return pa.array(values, kind)
        is_nested = bool(kinds & {list, dict})
        if is_nested and not wanted.is_as_written(name):
            return as_json(values)
        if wanted.rough:
            return pa.array([v if isinstance(v, str | None) else json.dumps(v) for v in values])
        self.any_spelled = True
        if is_nested:
            return pa.array(self._spelled(name), JSON)
        both = zip(values, self._spelled(name), strict=True)
        return pa.array([v if isinstance(v, str) else text for v, text in both], pa.string())

    def _not_unicode(self, name: str, values: list[Any]) -> pa.Array:
        """An escape of half a character is valid JSON. A byte that is not UTF-8 is not."""
        row = next(row for row, value in enumerate(values) if not _is_unicode(value))
        is_json = all(row.text or row.damage for row in self._rows)
        if not (is_json and _is_unicode(self._spelled(name))):
            raise RowError(row, f"in column {name!r}, {NOT_UTF8}")
        if self._wanted.rough:
            replaced = json.dumps(values, ensure_ascii=False).encode(errors="replace")
            return self._array(name, json.loads(replaced))
        if self._wanted.is_as_written(name):
            self.any_spelled = True
            return pa.array(self._spelled(name), JSON)
        raise RowError(row, f"column {name!r} has half of a character, as an escape; remove it")

    def _spelled(self, name: str) -> list[str | None]:
        return [found.get(name) for found in self._texts]

    @functools.cached_property
    def _texts(self) -> list[dict[str, str]]:
        return [_spellings(row) for row in self._rows]


def _spellings(row: Row) -> dict[str, str]:
    """The text of each value in the row. NaN, which pandas writes for an empty cell, has none."""
    found, at = {}, 0
    while key := _KEY.match(row.text, at):
        _, at = _decode(row.text, key.end())
        found[json.loads(key[1])] = row.text[key.end() : at]
    return {name: text for name, text in found.items() if text not in ("null", "NaN")}


def _check_ids(name: str, values: list[Any]) -> None:
    for row, value in enumerate(values):
        if not isinstance(value, list | None):
            raise RowError(row, f"column {name!r} holds {value!r:.40}, not a list of token ids")
        if value and (set(map(type, value)) - {int, float} or max(value) >= 2**63):
            bad = next(
                token for token in value if type(token) not in (int, float) or token >= 2**63
            )
            raise RowError(row, f"column {name!r} has a token that is no integer: {bad!r:.40}")


def _is_unicode(value: Any) -> bool:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return False
    return True
