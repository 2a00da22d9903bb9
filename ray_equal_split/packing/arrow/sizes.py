"""Reads from a table what planning needs to know of its rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import is_list, lengths_of, values_of, whole
from ..._common.names import ATTENTION_MASK, PART_LENGTHS
from ..._common.runs import offsets_of
from ..options import PackOptions
from ..planning.cutting import Sizes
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
    counts, parts = (
        _groups(table[PART_LENGTHS], lengths) if has_groups(table, options) else (None, None)
    )
    kept = None if options.unpad else _attended(table, options)
    padded = None if kept is None else np.diff(offsets_of(kept)[offsets_of(lengths)]) < lengths
    shared = None
    if options.share_prefix and counts is not None and parts is not None:
        shared = shared_tokens(table, options, counts, parts)
    return Sizes(lengths, budgets, counts, parts, padded, shared)


def unpadded(table: pa.Table, options: PackOptions) -> pa.Table:
    """The table without the tokens whose attention mask is 0."""
    if (kept := _attended(table, options)) is None:
        if len(table) and not is_per_token(ATTENTION_MASK, table[ATTENTION_MASK], options):
            raise ValueError(f"unpad=True needs a 0 or 1 for each token in {ATTENTION_MASK!r}")
        return table
    lengths, before = lengths_of(table[options.column]), offsets_of(kept)
    found = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in found.items():
        if is_per_token(name, column, options):
            check_per_token(name, column, options.column, lengths)
            values = whole(values_of(column).filter(kept))
            found[name] = pa.LargeListArray.from_arrays(before[offsets_of(lengths)], values)
    if has_groups(table, options):
        counts, parts = _groups(table[PART_LENGTHS], lengths)
        shorter = np.diff(before[offsets_of(parts)])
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
    totals = np.diff(offsets_of(parts)[offsets_of(counts)])
    has_empty = np.diff(offsets_of(parts < 1)[offsets_of(counts)]) * lengths > 0
    if (bad := (totals != lengths) | has_empty).any():
        row = int(bad.argmax())
        raise ValueError(
            f"{PART_LENGTHS} is {column[row].as_py()} in a row of {lengths[row]:,} tokens; its "
            "lengths must be above 0 and add up to the row's"
        )
    return counts, parts


def sizes_table(sizes: Sizes) -> pa.Table:
    """The sizes in a form that Ray can send and cut into windows."""

    def by_group(values: np.ndarray | None) -> pa.Array:
        if sizes.group_sizes is None or values is None:
            return pa.nulls(len(sizes.lengths), pa.large_list(pa.int64()))
        return pa.LargeListArray.from_arrays(offsets_of(sizes.group_sizes), values)

    padded = np.zeros(len(sizes.lengths), bool) if sizes.padded is None else sizes.padded
    groups = {"parts": by_group(sizes.parts), "shared": by_group(sizes.shared)}
    budgets = {f"budget {name}": uses for name, uses in sizes.budgets.items()}
    return pa.table({"length": sizes.lengths, **groups, "padded": padded, **budgets})


def sizes_from(table: pa.Table) -> Sizes:
    lengths, given = table["length"].to_numpy(), table["parts"]
    counts, parts = (None, None) if given.null_count == len(given) else _groups(given, lengths)
    shared = None
    if counts is not None and table["shared"].null_count < len(table):
        shared = np.zeros(counts.sum(), np.int64)
        has_it = np.repeat(table["shared"].is_valid().to_numpy(), counts)
        shared[has_it] = values_of(table["shared"]).to_numpy()
    budgets = {n.removeprefix("budget "): table[n].to_numpy() for n in table.column_names[4:]}
    return Sizes(lengths, budgets, counts, parts, table["padded"].to_numpy(), shared)
