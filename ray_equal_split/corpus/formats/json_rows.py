"""Turns the rows of a text file into tables, and finds those that are damaged."""

import codecs
import json
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from ..files.stores import FileError
from . import limits
from .base import Wanted
from .damage import DAMAGE, allow_damage
from .json_arrow import parse_with_arrow
from .json_columns import Columns, Row
from .json_types import depth_of
from .text import NOT_UTF8
from .types import RowError, normalize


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
        self._wanted, self._schema, self._place = wanted, schema, place

    def damaged(self, line: int, cause: str) -> Row:
        self.is_typical = False
        return Row(line, {}, "", allow_damage(f"{self._place(line)}: {cause}", self._wanted.skips))

    def refused(self, line: int, cause: str) -> FileError:
        return FileError(f"{self._place(line)}: {cause}")

    def parse_lines(self, text: bytes, first_line: int = 0) -> pa.Table:
        """One object a line, with any line end. Blank lines are no rows."""
        try:
            return parse_with_arrow(text, self._wanted, self._schema)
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

    def _table(self, rows: Sequence[Row]) -> pa.Table:
        first_lines = {name: row.line for row in reversed(rows) for name in row.values}
        names = self._wanted.among(dict.fromkeys(name for row in rows for name in row.values))
        given = sum(len(row.values) for row in rows)
        if limits.are_spare(len(names), limits.MOST_SPARE_COLUMNS, len(rows), given):
            name = names[limits.MOST_SPARE_COLUMNS]
            raise self.refused(first_lines[name], limits.too_many_columns(name))
        found = Columns(rows, self._wanted, self._schema)
        columns = {name: found.get(name) for name in names}
        self.is_typical &= not found.any_spelled
        table = pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])
        return normalize(table, self._wanted.tokens)


def is_message(value: Any) -> bool:
    keys = {key.lower() for key in value} if isinstance(value, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "text", "parts"})


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and any(map(is_message, value[:1]))


def stripped(line: bytes) -> bytes:
    """Files that were joined end to end have a byte-order mark in the middle too."""
    return line.removeprefix(codecs.BOM_UTF8).strip()
