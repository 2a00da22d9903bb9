"""Measures the size of rows.

These sizes decide where chunks are cut, and stored states point into chunks. So they are computed
here, and never taken from a library whose next version might count differently.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import as_lists, is_list, lengths_of, values_of
from ..._common.runs import sums_of

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def token_counts(table: pa.Table, name: str) -> np.ndarray | None:
    """Each row's tokens, counting an empty row as one, as Parquet does. None if there are none."""
    return np.maximum(1, lengths_of(table[name])) if has_tokens(table.schema, name) else None


def has_tokens(schema: pa.Schema, name: str) -> bool:
    if name not in schema.names or not is_list(kind := schema.field(name).type):
        return False
    if isinstance(kind, pa.BaseExtensionType):  # A tensor, which may have more axes.
        kind = as_lists(pa.chunked_array([], kind)).type
    return pa.types.is_integer(kind.value_type) or pa.types.is_null(kind.value_type)


def row_sizes(table: pa.Table, expanded: bool = False) -> np.ndarray:
    """About how many bytes each row takes. It is at least 1.

    A map, or a value that is coded by a dictionary or by runs, counts as 8 unless `expanded`.
    """
    sizes = (_sizes(column, expanded) for column in table.columns)
    return sum(sizes, np.ones(len(table), np.int64))


def _sizes(column: pa.ChunkedArray, expanded: bool) -> np.ndarray:
    kind = column.type
    if expanded and pa.types.is_map(kind):
        column = column.cast(kind := pa.list_(pa.struct([kind.key_field, kind.item_field])))
    if expanded and (pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)):
        return np.concatenate([np.zeros(0, np.int64), *map(_coded_sizes, column.chunks)])
    if is_list(kind):
        lengths, values = lengths_of(column), values_of(column)
        if pa.types.is_primitive(values.type):
            return lengths * _width(values.type)
        return sums_of(_sizes(values, expanded), lengths)
    if pa.types.is_struct(kind):
        fields = (_sizes(field, expanded) for field in column.flatten())
        return sum(fields, np.zeros(len(column), np.int64))
    if isinstance(kind, pa.BaseExtensionType):
        stored = pa.chunked_array([part.storage for part in column.chunks], kind.storage_type)
        return _sizes(stored, expanded)
    if kind in (pa.string_view(), pa.binary_view()):
        return _sizes(column.cast(pa.large_binary()), expanded)
    if kind in _STRINGS:
        return pc.binary_length(column).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(column), _width(kind), np.int64)


def _coded_sizes(part: pa.Array) -> np.ndarray:
    if pa.types.is_dictionary(part.type):
        values = part.dictionary
        places = part.indices.cast(pa.int64()).fill_null(-1).to_numpy()
    else:
        rows = np.arange(part.offset, part.offset + len(part))
        values = part.values
        places = part.run_ends.to_numpy().searchsorted(rows, "right")
    return np.r_[_sizes(pa.chunked_array([values]), True), 0][places]


def _width(kind: pa.DataType) -> int:
    if pa.types.is_null(kind):
        return 0
    fixed = pa.types.is_primitive(kind) or pa.types.is_fixed_size_binary(kind)
    return max(1, kind.bit_width // 8) if fixed else 8
