"""Reads every kind of list column that Ray and Arrow have as lengths and flat values."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .runs import offsets_of

SEQ_LENGTHS = "seq_lengths"
SEQ_ALIGN = "seq_align"
LABELS = "labels"
IGNORED = -100

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS) or _is_tensor(kind)


def _is_tensor(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType) and "tensor" in kind.extension_name


def as_lists(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column with a plain Arrow list type. A tensor's first axis becomes the list."""
    if not _is_tensor(column.type):
        return column
    chunks = column.chunks or [pa.array([], column.type)]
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


def tokens_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    """The token column as plain lists of integers."""
    check_present(table.column_names, name)
    column = as_lists(table[name])
    if is_list(column.type) and pa.types.is_integer(column.type.value_type):
        return column
    if pa.types.is_null(column.type) or (is_list(column.type) and not lengths_of(column).any()):
        # With no token to go by, Arrow guesses null and NumPy guesses float. Null is the type
        # that merges with any other block's.
        return pa.chunked_array([pa.nulls(len(column), pa.list_(pa.null()))])
    raise TypeError(
        f"column {name!r} must hold lists of integer token ids, but its type is {column.type}; "
        "tokenize first, or name the token column with column="
    )


def check_present(names: list[str], name: str) -> None:
    if name not in names:
        raise ValueError(f"there is no column {name!r}; the columns are {names}")


def check_unpacked(names: list[str]) -> None:
    for name in (SEQ_LENGTHS, SEQ_ALIGN):
        if name in names:
            raise ValueError(
                f"the data has a column {name!r}, so it is already packed; use the original "
                "sequences, or rename that column if it is your own"
            )


def check_no_null(values: pa.ChunkedArray, name: str) -> None:
    if values.null_count:
        raise ValueError(f"column {name!r} has a null inside a sequence")
