"""Reads the columns of a table of packs, for the collator."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..._common.arrow import is_list, lengths_of, values_of
from ..._common.names import GROUP_SIZES, LABELS, SEQ_LENGTHS
from ...packing.arrow import columns


def is_per_token(batch: pa.Table, name: str, pack_tokens: np.ndarray) -> bool:
    """Whether the table has this column, with one number for each token."""
    if name not in batch.column_names or not is_list(batch[name].type):
        return False
    column = batch[name]
    return not is_list(values_of(column).type) and bool((lengths_of(column) == pack_tokens).all())


def is_per_sequence(batch: pa.Table, name: str) -> bool:
    """Whether the column has one entry for each row that was packed."""
    entries = lengths_of(batch[GROUP_SIZES if GROUP_SIZES in batch.column_names else SEQ_LENGTHS])
    return is_list(batch[name].type) and bool((lengths_of(batch[name]) == entries).all())


def per_token(batch: pa.Table, name: str, pack_tokens: np.ndarray) -> np.ndarray:
    """The column's values for all packs, end to end."""
    columns.check_present(batch.column_names, name)
    column = batch[name]
    columns.check_all_rows_scored(name, column)
    if not is_list(column.type) or (lengths_of(column) != pack_tokens).any():
        way_out = "; it has one for each sequence, so name it in sequence_columns"
        raise ValueError(
            f"column {name!r} does not have a value for each token in {SEQ_LENGTHS!r}"
            + way_out * is_per_sequence(batch, name)
        )
    values = values_of(column)
    columns.check_no_null(values, name)
    if name == LABELS:
        columns.check_labels(values)
    array = values.to_numpy()
    return np.stack(array) if array.dtype == object else array  # A vector for each token.


def per_sequence(batch: pa.Table, name: str) -> torch.Tensor | list[Any]:
    """The column's entries for all packs, end to end. Those that are no numbers stay a list."""
    columns.check_present(batch.column_names, name)
    if not is_per_sequence(batch, name):
        raise ValueError(
            f"column {name!r} does not have an entry for each sequence; if it is a list, name it "
            "in pack's per_sequence, and if it is per token, in extra_columns"
        )
    values, shape = values_of(batch[name]), [-1]
    if is_list(values.type):
        values = values_of(values)
    while is_list(values.type):
        if len(sizes := np.unique(lengths_of(values))) > 1:
            raise ValueError(
                f"the entries of column {name!r} differ in more than their first axis, so they "
                f"cannot be concatenated: {sizes[0]} and {sizes[-1]} along axis {len(shape)}"
            )
        values = values_of(values)
        shape = [*shape, int(sizes.max(initial=0))]
    if not (
        pa.types.is_integer(values.type)
        or pa.types.is_floating(values.type)
        or values.type == pa.bool_()
    ):
        return values_of(batch[name]).to_pylist()
    if values.null_count:
        raise ValueError(f"column {name!r} has a null, which no tensor can hold")
    return torch.tensor(values.to_numpy().reshape(shape if len(values) else [0, *shape[1:]]))
