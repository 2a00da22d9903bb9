"""The fast path for JSON Lines: Arrow's reader, for input on which it agrees with Python's."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from .base import Wanted
from .json_columns import is_spelled
from .json_types import exact_type, kinds_of
from .types import normalize

_HEAD_BYTES, _HEAD_LINES = 1 << 16, 32  # The lines from which Arrow is told the types.


def parse_with_arrow(text: bytes, asked: Wanted, schema: pa.Schema) -> pa.Table:
    """Raises wherever Arrow's result could differ from Python's.

    Arrow is given the types of the first lines. If it found them itself, it would take text
    for dates, round long integers, and use memory for every key in every row.
    """
    head = text[: text.find(b"\n", _HEAD_BYTES) + 1 or None].splitlines()[:_HEAD_LINES]
    rows = [json.loads(line) for line in head if line]
    names = list(dict.fromkeys(name for row in rows for name in row))
    wanted = asked.among(names)
    if not wanted:
        raise ValueError("there is nothing for Arrow to read")
    values = {name: [dict.get(row, name) for row in rows] for name in names}
    if any(is_spelled(asked, schema, name, kinds_of(values[name])) for name in wanted):
        raise ValueError("a column is wanted as it was written")
    kinds = {name: exact_type(values[name]) for name in names}
    has_all = len(wanted) == len(asked.columns or ())
    ignores = has_all and not any("struct" in str(kinds[name]) for name in wanted)
    told = pa.schema([pa.field(name, kinds[name]) for name in (wanted if ignores else names)])

    reading = pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = pa.json.ParseOptions(
        explicit_schema=told, unexpected_field_behavior="ignore" if ignores else "error"
    )
    objects = _count_objects(text)
    table = pa.json.read_json(pa.BufferReader(text), reading, parsing).select(wanted)
    if len(table) != objects:
        raise ValueError("a line holds more or less than one object")
    table.validate(full=True)  # Arrow has not checked the UTF-8.
    if any(_may_be_rounded(part) for column in table.columns for part in column.chunks):
        raise ValueError("a long integer may have been rounded")
    return normalize(table, asked.tokens)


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
