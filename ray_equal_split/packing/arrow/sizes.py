"""Reads from a table what planning needs to know of its rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import is_list, lengths_of, values_of, whole
from ..._common.names import ATTENTION_MASK, PART_LENGTHS
from ..._common.runs import offsets_of, sums_of
from ..options import PackOptions
from ..planning.cutting import Groups, Sizes
from .columns import check_per_token
from .sharing import shared_tokens


def has_groups(table: pa.Table, options: PackOptions) -> bool:
    return PART_LENGTHS in table.column_names and PART_LENGTHS not in options.per_sequence


def is_per_token(name: str, column: pa.ChunkedArray, options: PackOptions) -> bool:
    per_row = name in options.per_sequence or name in options.budgets or name == PART_LENGTHS
    return is_list(column.type) and not per_row


def sizes_of(table: pa.Table, options: PackOptions) -> Sizes:
    lengths = lengths_of(table[options.column])
    budgets = {name: _uses(name, table[name]) for name in options.budgets}
    kept = None if options.unpad else _attended(table, options)
    padded = None if kept is None else sums_of(kept, lengths) < lengths
    if not has_groups(table, options):
        return Sizes(lengths, budgets, None, padded)
    counts, parts = _groups(table[PART_LENGTHS], lengths)
    shared = shared_tokens(table, options, counts, parts) if options.share_prefix else 0 * parts
    return Sizes(lengths, budgets, Groups(counts, parts, shared), padded)


def unpadded(table: pa.Table, options: PackOptions) -> pa.Table:
    """The table without the tokens whose attention mask is 0."""
    if (kept := _attended(table, options)) is None:
        if len(table) and not is_per_token(ATTENTION_MASK, table[ATTENTION_MASK], options):
            raise ValueError(f"unpad=True needs a 0 or 1 for each token in {ATTENTION_MASK!r}")
        return table
    lengths = lengths_of(table[options.column])
    offsets = offsets_of(sums_of(kept, lengths))
    found = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in found.items():
        if is_per_token(name, column, options):
            check_per_token(name, column, options.column, lengths)
            values = whole(values_of(column).filter(kept))
            found[name] = pa.LargeListArray.from_arrays(offsets, values)
    if has_groups(table, options):
        counts, parts = _groups(table[PART_LENGTHS], lengths)
        shorter = sums_of(kept, parts)
        found[PART_LENGTHS] = pa.LargeListArray.from_arrays(offsets_of(counts), shorter)
    return pa.table(found)


def _attended(table: pa.Table, options: PackOptions) -> np.ndarray | None:
    """For each token, whether it is no padding. None if there is no padding at all."""
    if ATTENTION_MASK not in table.column_names:
        return None
    column = table[ATTENTION_MASK]
    if not is_per_token(ATTENTION_MASK, column, options):
        return None
    values = values_of(column)
    if not pa.types.is_primitive(values.type) or pc.min(values).as_py() not in (0, False):
        return None
    check_per_token(ATTENTION_MASK, column, options.column, lengths_of(table[options.column]))
    return values.to_numpy() != 0


def _uses(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """A number counts as it is, a list by its length, and a null as 0."""
    if is_list(column.type):
        return lengths_of(column)
    try:
        if not (pa.types.is_primitive(column.type) or pa.types.is_null(column.type)):
            raise ValueError(f"its type is {column.type}")
        uses = column.cast(pa.int64()).fill_null(0).to_numpy()
        if uses.min(initial=0) < 0:
            raise ValueError(f"it has {uses.min()}")
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(
            f"a budget's column must hold whole numbers of 0 or more, or lists; {name!r}: {error}"
        ) from None
    return uses


def _groups(column: pa.ChunkedArray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's count of sequences, and their lengths. A row without any is one sequence."""
    if pa.types.is_null(column.type):
        column = column.cast(pa.list_(pa.int64()))
    values = values_of(column) if is_list(column.type) else None
    if (
        values is None
        or values.null_count
        or not (pa.types.is_integer(values.type) or not len(values))
    ):
        raise TypeError(f"column {PART_LENGTHS!r} must hold lists of lengths, not {column.type}")
    given = lengths_of(column)
    counts = np.maximum(given, lengths > 0)
    parts = np.repeat(lengths, counts)
    parts[np.repeat(given > 0, counts)] = values.cast(pa.int64()).to_numpy()
    totals = sums_of(parts, counts)
    has_empty = sums_of(parts < 1, counts) * lengths > 0
    if (bad := (totals != lengths) | has_empty).any():
        row = int(bad.argmax())
        raise ValueError(
            f"{PART_LENGTHS} is {column[row].as_py()} in a row of {lengths[row]:,} tokens; its "
            "lengths must be above 0 and add up to the row's"
        )
    return counts, parts
