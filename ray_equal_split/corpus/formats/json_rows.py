"""Turns JSON text into tables. Arrow parses what it can, and Python finds what is wrong."""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..._common.arrow import JSON
from ..files.stores import FileError
from . import limits
from .base import Wanted
from .damage import DAMAGE, allow_damage
from .json_types import depth_of, exact_type, kinds_of
from .text import NOT_UTF8
from .types import RowError, as_json, normalize

_HEAD_BYTES, _HEAD_LINES = 1 << 16, 32  # The lines from which Arrow is told the types.
_KEY = re.compile(r'\s*[{,]\s*("[^"\\]*(?:\\.[^"\\]*)*")\s*:\s*')
_decode = json.JSONDecoder().raw_decode


class Row(NamedTuple):
    """One row of a text file as Python values, with the line on which it starts."""

    line: int
    values: dict[str, Any]
    text: str = ""  # The JSON that it was parsed from.
    damage: str = ""  # What is wrong with it, if it is a placeholder.


class TableMaker:
    """Makes tables of one file's rows.

    Args:
        schema: That of the file's whole source, as far as it is known.
        place: Names the file and a line of it, for a message.

    Attributes:
        is_typical: Whether the tables so far are those that a `Wanted.rough` reading gives too.
    """

    def __init__(self, wanted: Wanted, schema: pa.Schema, place: Callable[[int], str]) -> None:
        self.is_typical = True
        self._wanted, self._place = wanted, place
        self._kinds = dict(zip(schema.names, schema.types, strict=True))

    def damaged(self, line: int, cause: str) -> Row:
        self.is_typical = False
        return Row(line, {}, "", allow_damage(f"{self._place(line)}: {cause}", self._wanted.skips))

    def refused(self, line: int, cause: str) -> FileError:
        return FileError(f"{self._place(line)}: {cause}")

    def parse_lines(self, text: bytes, first_line: int = 0) -> pa.Table:
        """One object a line, with any line end. Blank lines are no rows."""
        try:
            return self._parse_with_arrow(text)
        except (ValueError, TypeError, RecursionError, pa.ArrowException):
            lines = enumerate(map(stripped, text.splitlines()), first_line)
        return self.table_of([self._parse_line(line, text) for line, text in lines if text])

    def row(self, line: int, value: Any, text: str) -> Row:
        if _is_chat(value):
            value, text = {"messages": value}, f'{{"messages": {text}}}'
        if not isinstance(value, dict):
            return self.damaged(line, f"a row must be a JSON object, not {text:.40}")
        may_be_deep = text.count("{") + text.count("[") > limits.MOST_DEPTH
        if may_be_deep and depth_of(value) > limits.MOST_DEPTH:
            return self.damaged(line, limits.too_deep())
        return Row(line, value, text)

    def table_of(self, rows: Sequence[Row]) -> pa.Table:
        """A column for each key that any row has."""
        try:
            table = self._table(rows)
        except RowError as error:
            self.damaged(rows[error.row].line, str(error))
            # Whether a row's token ids are wrong can depend on another row's being a list.
            listed = [row for row in rows if isinstance(row.values.get(self._wanted.tokens), list)]
            model = [Row(0, {self._wanted.tokens: [0]})] if listed else []
            rows = [self._alone(row, model) for row in rows]
            table = self._table(rows)
        if any(row.damage for row in rows):
            return table.append_column(DAMAGE, pa.array([row.damage or None for row in rows]))
        return table

    def _alone(self, row: Row, model: list[Row]) -> Row:
        try:
            self._table([row, *model])
        except RowError as error:
            return self.damaged(row.line, str(error))
        return row

    def _parse_line(self, line: int, content: bytes) -> Row:
        try:
            value = json.loads(text := content.decode())
        except UnicodeDecodeError:
            return self.damaged(line, NOT_UTF8)
        except RecursionError:
            return self.damaged(line, limits.too_deep())
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: character {error.pos + 1}"
            return self.damaged(line, f"not JSON Lines, with one whole object a line ({cause})")
        except ValueError as error:  # A number of thousands of digits.
            return self.damaged(line, str(error))
        if not (isinstance(value, dict) or _is_chat(value)):
            return self.damaged(line, "not JSON Lines, with one object a line")
        return self.row(line, value, text)

    def _parse_with_arrow(self, text: bytes) -> pa.Table:
        """Raises wherever Arrow's result could differ from Python's.

        Arrow is given the types of the first lines. If it found them itself, it would take text
        for dates, round long integers, and use memory for every key in every row.
        """
        head = text[: text.find(b"\n", _HEAD_BYTES) + 1 or None].splitlines()[:_HEAD_LINES]
        rows = [json.loads(line) for line in head if line]
        names = list(dict.fromkeys(name for row in rows for name in row))
        wanted = self._wanted.among(names)
        if not wanted:
            raise ValueError("there is nothing for Arrow to read")
        values = {name: [dict.get(row, name) for row in rows] for name in names}
        if any(self._is_spelled(name, kinds_of(values[name])) for name in wanted):
            raise ValueError("a column is wanted as it was written")
        kinds = {name: exact_type(values[name]) for name in names}
        has_all = len(wanted) == len(self._wanted.columns or ())
        ignores = has_all and not any("struct" in str(kinds[name]) for name in wanted)
        schema = pa.schema([pa.field(name, kinds[name]) for name in (wanted if ignores else names)])

        reading = pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        parsing = pa.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="ignore" if ignores else "error"
        )
        objects = _count_objects(text)
        table = pa.json.read_json(pa.BufferReader(text), reading, parsing).select(wanted)
        if len(table) != objects:
            raise ValueError("a line holds more or less than one object")
        table.validate(full=True)  # Arrow has not checked the UTF-8.
        if any(_may_be_rounded(part) for column in table.columns for part in column.chunks):
            raise ValueError("a long integer may have been rounded")
        return normalize(table, self._wanted.tokens)

    def _table(self, rows: Sequence[Row]) -> pa.Table:
        first_lines = {name: row.line for row in reversed(rows) for name in row.values}
        names = self._wanted.among(dict.fromkeys(name for row in rows for name in row.values))
        given = sum(len(row.values) for row in rows)
        if limits.are_spare(len(names), limits.MOST_SPARE_COLUMNS, len(rows), given):
            name = names[limits.MOST_SPARE_COLUMNS]
            raise self.refused(first_lines[name], limits.too_many_columns(name))
        spellings: list[dict[str, str]] = []

        def spelled(name: str) -> list[str | None]:
            spellings[:] = spellings or [_spellings(row) for row in rows]
            return [found.get(name) for found in spellings]

        columns = {name: self._column(name, rows, spelled) for name in names}
        table = pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])
        return normalize(table, self._wanted.tokens)

    def _is_spelled(self, name: str, kinds: set[type]) -> bool:
        """Whether a column with values of these kinds must stay the text that the file holds."""
        wanted, in_source = self._wanted, self._kinds.get(name, pa.null())
        if kinds & {list, dict}:
            return wanted.is_as_written(name) or name in wanted.verbatim
        if wanted.rough or kinds <= {str}:
            return False
        is_whole = kinds == {int} and pa.types.is_integer(in_source)
        return in_source == pa.string() or (wanted.is_as_written(name) and not is_whole)

    def _column(
        self, name: str, rows: Sequence[Row], spelled: Callable[[str], list[str | None]]
    ) -> pa.Array:
        wanted, values = self._wanted, [row.values.get(name) for row in rows]
        if name == wanted.tokens and any(isinstance(value, list) for value in values):
            _check_ids(name, values)
        try:
            return self._array(name, values, spelled)
        except UnicodeEncodeError:
            pass
        # An escape such as \ud83d is valid JSON. A byte that is not UTF-8 is not.
        is_escaped = all(row.text or row.damage for row in rows) and _is_unicode(spelled(name))
        if is_escaped and wanted.rough:
            replaced = json.dumps(values, ensure_ascii=False).encode(errors="replace")
            return self._array(name, json.loads(replaced), spelled)
        if is_escaped and wanted.is_as_written(name):
            self.is_typical = False
            return pa.array(spelled(name), JSON)
        row = next(row for row, value in enumerate(values) if not _is_unicode(value))
        if is_escaped:
            raise RowError(row, f"column {name!r} has half of a character, as an escape; remove it")
        raise RowError(row, f"in column {name!r}, {NOT_UTF8}")

    def _array(
        self, name: str, values: list[Any], spelled: Callable[[str], list[str | None]]
    ) -> pa.Array:
        wanted, kinds = self._wanted, kinds_of(values)
        if not self._is_spelled(name, kinds):
            kind = exact_type(values, spare_keys=not wanted.rules.limits_keys)
            if kind is not None:
                return pa.array(values, kind)
        is_nested = bool(kinds & {list, dict})
        if is_nested and not wanted.is_as_written(name):
            return as_json(values)
        if wanted.rough:
            return pa.array([v if isinstance(v, str | None) else json.dumps(v) for v in values])
        self.is_typical = False
        if is_nested:
            return pa.array(spelled(name), JSON)
        both = zip(values, spelled(name), strict=True)
        return pa.array([v if isinstance(v, str) else text for v, text in both], pa.string())


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "parts"})


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:1]))


def stripped(line: bytes) -> bytes:
    """Files that were joined end to end have a byte-order mark in the middle too."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _spellings(row: Row) -> dict[str, str]:
    """The text of each value in the row. NaN, which pandas writes for an empty cell, has none."""
    found, at = {}, 0
    while key := _KEY.match(row.text, at):
        _, at = _decode(row.text, key.end())
        found[json.loads(key[1])] = row.text[key.end() : at]
    return {name: text for name, text in found.items() if text not in ("null", "NaN")}


def _count_objects(text: bytes) -> int:
    """The lines that are not empty. Raises if one does not start an object."""
    data = np.frombuffer(text, np.uint8)
    low = np.flatnonzero(data[:-1] <= 13)
    ends = low[np.isin(data[low], (10, 13))]
    firsts = data[np.r_[0, ends + 1]]
    if not np.isin(firsts, (10, 13, ord("{"))).all():
        raise ValueError("a line does not start an object")
    return int(np.count_nonzero(firsts == ord("{")))


def _may_be_rounded(values: pa.Array) -> bool:
    if pa.types.is_struct(values.type):
        return any(map(_may_be_rounded, values.flatten()))
    if pa.types.is_list(values.type):
        return _may_be_rounded(values.flatten())
    return pa.types.is_floating(values.type) and (pc.max(pc.abs(values)).as_py() or 0) >= 2**53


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
