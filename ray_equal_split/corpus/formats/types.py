"""Gives tables from different files the same columns and types."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import JSON, is_list, is_mask, lengths_of, values_of, without_nulls
from ..._common.names import LABELS
from ..._common.tokenizers import tokenizer_metadata
from . import limits


class RowError(ValueError):
    """Bad data in a row of a table. Its reader knows which line or row group that is."""

    def __init__(self, row: int, cause: str, place: str = "") -> None:
        super().__init__(row, cause, place)
        self.row, self.cause, self.place = row, cause, place

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" if self.place else self.cause


def holds_ids(name: str, tokens: str) -> bool:
    """Whether a column of this name has a whole number for each token."""
    return name in (tokens, LABELS) or is_mask(name)


def normalize(table: pa.Table, tokens: str) -> pa.Table:
    """Check the token ids, and turn those that were saved as 1.0 into integers."""
    names = table.column_names
    for place, (name, column) in enumerate(zip(names, table.columns, strict=True)):
        if not (holds_ids(name, tokens) and is_list(column.type)):
            continue
        values = values_of(column)
        is_float = pa.types.is_floating(values.type)
        if not (is_float or values.null_count):
            continue
        bad = values.is_null()
        if is_float:
            whole = pc.and_(pc.equal(values, pc.trunc(values)), pc.less(pc.abs(values), 2.0**53))
            bad = pc.invert(whole).fill_null(True)
        if (first := pc.index(bad, True).as_py()) < 0:
            table = table.set_column(place, name, column.cast(pa.list_(pa.int64())))
        elif name == tokens:
            row = int(np.searchsorted(lengths_of(column).cumsum(), first, "right"))
            token = values[first].as_py()
            raise RowError(row, f"column {name!r} has a token that is no integer: {token!r}")
    return table


def merge_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Every column of `schemas`, each with a type that holds all its values, and its tokenizer."""
    kinds: dict[str, pa.DataType] = {}
    metadata: dict[str, dict[bytes, bytes] | None] = {}
    widest = 0
    for schema in schemas:
        for field in schema:
            name, kind = field.name, field.type
            kinds[name] = _merge(name, kinds.get(name, kind), kind)
            if field.metadata:
                metadata[name] = tokenizer_metadata(field, metadata.get(name))
        widest = max(widest, len(schema))
        if len(kinds) > widest + limits.MOST_SPARE_COLUMNS:
            raise ValueError(limits.too_many_columns(list(kinds)[-1]))
    return pa.schema(pa.field(n, kind, metadata=metadata.get(n)) for n, kind in kinds.items())


def _merge(name: str, first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    first, second = (k.value_type if pa.types.is_dictionary(k) else k for k in (first, second))
    try:
        merged = _unify(first, second)
        # Ids need no more than 63 bits, and a label may be negative.
        is_ids = holds_ids(name, "input_ids") and merged == pa.list_(pa.uint64())
        return pa.list_(pa.int64()) if is_ids else merged
    except (pa.ArrowTypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError):
        pass
    if all(map(_is_scalar, (first, second))):
        return pa.string()  # Such as ids that are numbers in one file and text in another.
    if all(map(_is_json, (first, second))) and not any(map(_is_numbers, (first, second))):
        return JSON
    raise ValueError(
        f"column {name!r} is {first} in some rows and {second} in others; leave it out with "
        "columns=, or give it one type"
    )


def _unify(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Arrow's widest type of the two, unless that would not hold all values of both exactly."""
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            fields[field.name] = _unify(fields.get(field.name, field.type), field.type)
        if len(fields) > max(4 * limits.MOST_SPARE_KEYS, first.num_fields, second.num_fields):
            raise pa.ArrowTypeError("too many keys")
        return pa.struct(fields)
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_unify(first.value_type, second.value_type))
    both = first, second
    if any(map(pa.types.is_decimal, both)) and any(map(pa.types.is_floating, both)):
        raise pa.ArrowTypeError("a float rounds a decimal")
    if set(both) == {pa.int64(), pa.uint64()}:  # As for hashes, of which some files have no large.
        return pa.uint64()
    schemas = [pa.schema({"": kind}) for kind in both]
    return pa.unify_schemas(schemas, promote_options="permissive").types[0]


def _is_scalar(kind: pa.DataType) -> bool:
    is_text = kind in (pa.string(), pa.large_string(), pa.string_view())
    return is_text or pa.types.is_primitive(kind) or pa.types.is_decimal(kind)


def is_plain_value(kind: pa.DataType) -> bool:
    """Whether values of this type are JSON's texts, numbers or booleans."""
    return _is_json(kind) and not pa.types.is_nested(kind)


def _is_numbers(kind: pa.DataType) -> bool:
    return is_list(kind) and pa.types.is_primitive(getattr(kind, "value_type", pa.int8()))


def _is_json(kind: pa.DataType) -> bool:
    if pa.types.is_nested(kind):
        return all(_is_json(kind.field(place).type) for place in range(kind.num_fields))
    plain = (JSON, pa.null(), pa.bool_(), pa.string(), pa.large_string())
    return kind in plain or pa.types.is_integer(kind) or pa.types.is_floating(kind)


def as_json(values: Iterable[Any]) -> pa.Array:
    """Values that no one Arrow type fits, as JSON text."""
    texts = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
    return pa.array(texts, JSON)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with the columns of `schema`, which was merged from its own and others."""
    if table.schema == schema:
        return table.replace_schema_metadata()
    present = set(table.column_names)
    columns = [
        _cast(table[field.name], field)
        if field.name in present
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def _cast(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray | pa.Array:
    if column.type == field.type:
        return column
    if field.type == JSON:
        return as_json(map(without_nulls, column.to_pylist()))
    try:
        try:
            return column.cast(field.type)
        except (pa.ArrowTypeError, pa.ArrowNotImplementedError):  # Such as structs that differ.
            return pa.array(column.to_pylist(), field.type)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(
            f"column {field.name!r} does not fit {field.type}, which it is in other rows: {error}; "
            "leave it out with columns=, or give it one type"
        ) from None


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    if len(tables) == 1:
        return tables[0]
    schema = merge_schemas(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)
