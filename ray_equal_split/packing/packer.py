"""Packs an Arrow table."""

from typing import Any

import numpy as np
import pyarrow as pa

from . import columns
from .columns import IGNORED, LABELS, SEQ_ALIGN, SEQ_LENGTHS
from .counts import Counts
from .gather import gather, whole
from .options import PackOptions
from .runs import offsets_of
from .window import lay_out

# An Arrow `list` has 32-bit offsets.
MAX_WINDOW_TOKENS = 2**31 - 1


class Packer:
    """Turns a table of sequences into a table of packs. It takes the options of `pack`.

    >>> table = pa.table({"input_ids": [[1, 2, 3], [4], [5, 6]], "id": ["a", "b", "c"]})
    >>> for row in Packer(4, shuffle=False)(table).to_pylist():
    ...     print(row)
    {'input_ids': [1, 2, 3, 4], 'id': ['a', 'b'], 'seq_lengths': [3, 1]}
    {'input_ids': [5, 6], 'id': ['c'], 'seq_lengths': [2]}
    """

    def __init__(self, max_length: int, **options: Any) -> None:
        self.options = PackOptions(max_length, **options)

    def __call__(self, table: pa.Table) -> pa.Table:
        """The packs. What was left out or cut is logged as one warning."""
        packs, counts = self.pack(table)
        counts.log(self.options)
        return packs

    def pack(self, table: pa.Table) -> tuple[pa.Table, Counts]:
        """The packs, and the counts of what went into them."""
        if not isinstance(table, pa.Table):
            raise TypeError(
                f"Packer takes a pyarrow.Table, got {type(table).__name__}; use pack(), or pass "
                'batch_format="pyarrow" to map_batches'
            )
        table = self.prepare(table)
        tables, total = [], Counts()
        for start in range(0, max(len(table), 1), self.options.window):
            packs, counts = self._pack_window(table.slice(start, self.options.window))
            tables.append(packs)
            total = total.plus(counts)
        return pa.concat_tables(tables), total

    def check_names(self, names: list[str]) -> None:
        for name in (self.options.column, *self.options.per_sequence):
            columns.check_present(names, name)
        columns.check_unpacked(names)

    def prepare(self, table: pa.Table) -> pa.Table:
        """The table with each per-token column as plain lists, whatever form it came in."""
        self.check_names(table.column_names)
        prepared = {
            name: columns.as_lists(column) if self._per_token(name, column) else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        prepared[self.options.column] = columns.tokens_of(table, self.options.column)
        return pa.table(prepared)

    def _per_token(self, name: str, column: pa.ChunkedArray) -> bool:
        return columns.is_list(column.type) and name not in self.options.per_sequence

    def _pack_window(self, table: pa.Table) -> tuple[pa.Table, Counts]:
        row_lengths = columns.lengths_of(table[self.options.column])
        layout = lay_out(row_lengths, self.options)
        if layout.counts.tokens > MAX_WINDOW_TOKENS:
            raise ValueError(
                f"a window holds {layout.counts.tokens:,} tokens, and the limit is "
                f"{MAX_WINDOW_TOKENS:,}; lower window={self.options.window}"
            )
        order, bounds = layout.plan.order, layout.plan.offsets
        seq_lengths = layout.lengths[order]
        token_offsets = offsets_of(seq_lengths)
        starts = offsets_of(row_lengths)[layout.rows] + layout.skips
        targets = np.empty_like(order)
        targets[order] = token_offsets[:-1]

        packed = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if self._per_token(name, column):
                values = self._values(name, column, row_lengths)
                packed[name] = _lists(
                    token_offsets[bounds], gather(values, starts, layout.lengths, targets)
                )
            else:
                packed[name] = _lists(bounds, whole(column).take(layout.rows[order]))
        packed[SEQ_LENGTHS] = _lists(bounds, pa.array(seq_lengths.astype(np.int32)))
        if self.options.align > 1:
            packed[SEQ_ALIGN] = np.full(layout.plan.num_packs, self.options.align, np.int32)

        counts = layout.counts
        if counts.overlong and self.options.overlong == "truncate":
            counts = counts._replace(unlabelled=self._unlabelled(table, row_lengths))
        return pa.table(packed), counts

    def _values(self, name: str, column: pa.ChunkedArray, lengths: np.ndarray) -> pa.ChunkedArray:
        """A per-token column's values, checked against the tokens' `lengths`."""
        values = columns.values_of(column)
        if name == self.options.column:
            columns.check_no_null(values, name)
            return values.cast(pa.int64()) if pa.types.is_null(values.type) else values
        own = columns.lengths_of(column)
        if (differs := own != lengths).any():
            row = differs.argmax()
            raise ValueError(
                f"column {name!r} has {own[row]:,} values in a row where {self.options.column!r} "
                f"has {lengths[row]:,} tokens; if it is not per token, pass "
                f"per_sequence=[{name!r}] or drop it"
            )
        return values

    def _unlabelled(self, table: pa.Table, row_lengths: np.ndarray) -> int:
        """How many sequences have labels, or set bits in a mask, only in the part cut off."""
        capacity = self.options.capacity
        rows = set()
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_mask = name.endswith(("_mask", "_masks"))
            if (name == LABELS or is_mask) and self._per_token(name, column):
                for row in np.flatnonzero(row_lengths > capacity):
                    values = column[row].values.to_numpy(zero_copy_only=False)
                    scored = values != (0 if is_mask else IGNORED)
                    # Nothing predicts a first token, so its label does not count.
                    if scored[capacity:].any() and not scored[1:capacity].any():
                        rows.add(row)
        return len(rows)


def _lists(offsets: np.ndarray, values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
