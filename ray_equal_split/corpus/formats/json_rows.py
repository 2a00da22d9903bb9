"""Turns JSON text into tables. Arrow parses what it can, and Python finds what is wrong."""

import codecs
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .base import Wanted
from .text import NOT_UTF8
from .types import RowError, as_json, normalize


class LineError(ValueError):
    """Bad data in a line of some text, counted from 0."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def parse_lines(text: bytes, wanted: Wanted) -> pa.Table:
    """One object a line, with any line end. Blank lines are no rows."""
    try:
        if not any(f'"{name}"'.encode() in text for name in wanted.verbatim):
            return _parse_with_arrow(text, wanted)
    except (ValueError, pa.ArrowException):
        pass
    rows, lines = [], []
    for line, content in enumerate(text.splitlines()):
        if content := stripped(content):
            rows.append(_parse_line(line, content))
            lines.append(line)
    return table_of(rows, lines, wanted)


def stripped(line: bytes) -> bytes:
    """Files that were joined end to end have a byte-order mark in the middle too."""
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _parse_with_arrow(text: bytes, wanted: Wanted) -> pa.Table:
    """Raises wherever Arrow's result could differ from Python's."""
    data = np.frombuffer(text, np.uint8)
    is_end = (data == 10) | (data == 13)
    firsts = data[np.flatnonzero(np.r_[True, is_end[:-1]] & ~is_end)]
    if (firsts != ord("{")).any():
        raise ValueError("a line does not start an object")

    def parse(schema: pa.Schema | None = None) -> pa.Table:
        reading = pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
        parsing = pa.json.ParseOptions(explicit_schema=schema)
        return pa.json.read_json(pa.BufferReader(text), reading, parsing)

    table = parse()
    if "timestamp" in str(table.schema.types):  # Text that looks like a date stays text.
        table = parse(pa.schema(_without_dates(pa.struct(table.schema))))
    if len(table) != len(firsts):
        raise ValueError("a line holds more or less than one object")
    table = table.select(wanted.among(table.column_names))
    table.validate(full=True)  # Arrow has not checked the UTF-8.
    for column in table.columns:
        if pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53:
            raise ValueError("a long integer may have been rounded")
    return normalize(table, wanted.tokens)


def _without_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _without_dates(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_dates(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _parse_line(line: int, content: bytes) -> dict[str, Any]:
    try:
        row = json.loads(content.decode())
    except UnicodeDecodeError:
        raise LineError(line, NOT_UTF8) from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: character {error.pos + 1}"
        raise LineError(line, f"not JSON Lines, with one whole object a line ({cause})") from None
    if not isinstance(row, dict):
        raise LineError(line, "not JSON Lines, with one object a line")
    return row


def table_of(rows: Sequence[dict[str, Any]], lines: Sequence[int], wanted: Wanted) -> pa.Table:
    """A column for each key that any row has. `lines` says where each row stands."""
    names = wanted.among(dict.fromkeys(name for row in rows for name in row))
    try:
        columns = {name: _column(name, [row.get(name) for row in rows], wanted) for name in names}
        table = pa.table(columns) if columns else pa.table({"": pa.nulls(len(rows))}).select([])
        return normalize(table, wanted.tokens)
    except RowError as error:
        raise LineError(lines[error.row], str(error)) from None


def _column(name: str, values: list[Any], wanted: Wanted) -> pa.Array:
    if name == wanted.tokens and any(isinstance(value, list) for value in values):
        _check_ids(name, values)
    try:
        if name in wanted.verbatim and any(isinstance(value, list | dict) for value in values):
            return as_json(values)
        return _best_fit(values)
    except UnicodeEncodeError:
        row = next(row for row, value in enumerate(values) if not _is_unicode(value))
        raise RowError(row, f"column {name!r} has half of a character; {NOT_UTF8}") from None


def _best_fit(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    for kind in (None, pa.uint64()) if kinds == {int} else (None,):
        try:
            if bool not in kinds or kinds == {bool}:
                return pa.array(values, kind)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            pass
    if kinds & {list, dict}:
        return as_json(values)
    return pa.array([v if v is None or isinstance(v, str) else json.dumps(v) for v in values])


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
