"""Arrow operations that work on every type, and on every kind of list that Ray and Arrow have."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .names import MASK_ENDINGS
from .runs import offsets_of

JSON = pa.json_()  # The type of values that no other Arrow type fits.

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def is_mask(name: str) -> bool:
    return name.endswith(MASK_ENDINGS)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) or _is_tensor(kind)


def _is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and "tensor" in kind.extension_name


def as_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column with a plain Arrow list type. A tensor's first axis becomes the list."""
    if not _is_tensor(column.type):
        return column
    chunks = column.chunks or [pa.nulls(0, column.type)]
    return pa.chunked_array([_tensor_as_lists(chunk) for chunk in chunks])


def _tensor_as_lists(tensors: pa.ExtensionArray) -> pa.LargeListArray:
    data = tensors.storage
    valid = data.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_struct(data.type):  # Each row has a shape of its own.
        fields = dict(zip((field.name for field in data.type), data.flatten(), strict=True))
        data = fields["data"]
        given = fields["shape"].flatten().to_numpy().reshape(-1, tensors.type.ndim)
    else:
        given = np.array(tensors.type.shape)
    shapes = np.zeros((len(data), given.shape[-1]), np.int64)
    shapes[valid] = given
    values = data.flatten()
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        values = pa.LargeListArray.from_arrays(offsets_of(lengths), values)
    return values


def lengths_of(column: pa.ChunkedArray) -> np.ndarray:
    """The length of each list. A null counts as empty."""
    lengths = pc.list_value_length(as_lists(column))
    return (lengths.fill_null(0) if lengths.null_count else lengths).to_numpy().astype(np.int64)


def values_of(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values of all lists, end to end, without a copy."""
    lists = as_lists(column)
    return pa.chunked_array([chunk.flatten() for chunk in lists.chunks], lists.type.value_type)


def whole(values: pa.ChunkedArray) -> pa.Array:
    """The values in one piece, with no copy if they already are."""
    if values.num_chunks == 1:
        return values.chunk(0)
    return pa.concat_arrays(values.chunks) if values.num_chunks else pa.nulls(0, values.type)


def empty_table(schema: pa.Schema) -> pa.Table:
    """`Schema.empty_table` lacks union and nested run-end types."""
    return pa.Table.from_batches([], schema)


def take_runs(values: pa.ChunkedArray, starts: np.ndarray, lengths: np.ndarray) -> pa.Array:
    """Each `values[start : start + length]`, end to end."""
    if not len(starts):
        return whole(values[:0])
    return pa.LargeListViewArray.from_arrays(starts, lengths, whole(values)).flatten()


def take(values: pa.ChunkedArray, rows: np.ndarray) -> pa.Array:
    """The values at `rows`. Arrow's own `take` lacks view and run-end types, also nested."""
    try:
        return whole(values.take(rows))
    except pa.ArrowNotImplementedError:
        return take_runs(values, np.asarray(rows, np.int64), np.ones(len(rows), np.int64))


def take_rows(table: pa.Table, rows: np.ndarray) -> pa.Table:
    if not table.num_columns:
        return table[: len(rows)]
    return pa.table([take(column, rows) for column in table.columns], schema=table.schema)


def without_nulls(value: Any) -> Any:
    """A Python value without the keys that Arrow added to it, since other rows have them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
