"""How large rows are. These numbers decide where chunks are cut, so they use no library's own."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._arrow import as_lists, is_list, lengths_of, values_of
from ..._runs import offsets_of

_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def token_counts(table: pa.Table, name: str) -> np.ndarray | None:
    """Each row's tokens, counting an empty row as one, as Parquet does. None if there are none."""
    if name not in table.column_names or not is_list(table[name].type):
        return None
    column = as_lists(table[name])
    kind = column.type.value_type
    is_ids = pa.types.is_integer(kind) or pa.types.is_null(kind)
    return np.maximum(1, lengths_of(column)) if is_ids else None


def row_sizes(table: pa.Table) -> np.ndarray:
    """About how many bytes each row takes. It is at least 1."""
    return sum(map(_sizes, table.columns), np.ones(len(table), np.int64))


def _sizes(column: pa.ChunkedArray) -> np.ndarray:
    kind = column.type
    if is_list(kind):
        lengths, values = lengths_of(column), values_of(column)
        if pa.types.is_primitive(values.type):
            return lengths * _width(values.type)
        return np.diff(offsets_of(_sizes(values))[offsets_of(lengths)])
    if pa.types.is_struct(kind):
        return sum(map(_sizes, column.flatten()), np.zeros(len(column), np.int64))
    if isinstance(kind, pa.BaseExtensionType):
        return _sizes(pa.chunked_array([part.storage for part in column.chunks], kind.storage_type))
    if kind in (pa.string_view(), pa.binary_view()):
        return _sizes(column.cast(pa.large_binary()))
    if kind in _STRINGS:
        return pc.binary_length(column).fill_null(0).to_numpy().astype(np.int64)
    return np.full(len(column), _width(kind), np.int64)


def _width(kind: pa.DataType) -> int:
    if pa.types.is_null(kind):
        return 0
    fixed = pa.types.is_primitive(kind) or pa.types.is_fixed_size_binary(kind)
    return max(1, kind.bit_width // 8) if fixed else 8
