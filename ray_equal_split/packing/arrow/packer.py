"""Packs an Arrow table."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from ..._arrow import as_lists, is_list, is_mask, lengths_of, take, values_of, whole
from ..._checks import known_options
from ..._runs import offsets_of
from ..counts import Counts
from ..options import PackOptions
from ..planning import lay_out
from . import columns
from .columns import IGNORED, LABELS, SEQ_ALIGN, SEQ_LENGTHS
from .gather import gather, is_plain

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
        known_options(options, [field.name for field in fields(PackOptions)])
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
        tables, total = [], Counts()
        for packs, counts in self.windows(table):
            tables.append(packs)
            total = total.plus(counts)
        return pa.concat_tables(tables), total

    def windows(
        self, table: pa.Table, order: np.ndarray | None = None
    ) -> Iterator[tuple[pa.Table, Counts]]:
        """Each window's packs and counts. `order` shuffles the rows first, at no cost of a copy."""
        table, size = self.prepare(table), self.options.window
        shuffled = None if order is None else _Sequences(table, self.options)
        for start in range(0, max(len(table), 1), size):
            if shuffled and order is not None:
                yield shuffled.pack(order[start : start + size])
            else:
                window = table.slice(start, size)
                yield _Sequences(window, self.options).pack(np.arange(len(window)))

    def check_names(self, names: list[str]) -> None:
        for name in (self.options.column, *self.options.per_sequence):
            columns.check_present(names, name)
        columns.check_unpacked(names)
        columns.check_distinct(names)

    def prepare(self, table: pa.Table) -> pa.Table:
        """The table with each per-token column as plain lists, whatever form it came in."""
        self.check_names(table.column_names)
        prepared = {
            name: as_lists(column) if _per_token(name, column, self.options) else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        prepared[self.options.column] = columns.tokens_of(table, self.options.column)
        return pa.table(prepared)


def _per_token(name: str, column: pa.ChunkedArray, options: PackOptions) -> bool:
    return is_list(column.type) and name not in options.per_sequence


class _Sequences:
    """A prepared table, checked and opened up so that any of its rows can be packed."""

    def __init__(self, table: pa.Table, options: PackOptions) -> None:
        self._table, self._options = table, options
        self._lengths = lengths_of(table[options.column])
        self._offsets = offsets_of(self._lengths)
        self._per_token = {n for n in table.column_names if _per_token(n, table[n], options)}
        self._values: dict[str, pa.ChunkedArray] = {}
        for name in table.column_names:
            values = self._flat(name) if name in self._per_token else table[name]
            in_pieces = name in self._per_token and is_plain(values)
            self._values[name] = values if in_pieces else pa.chunked_array([whole(values)])

    def _flat(self, name: str) -> pa.ChunkedArray:
        """A per-token column's values, end to end."""
        column, tokens = self._table[name], self._options.column
        values = values_of(column)
        if name == tokens:
            columns.check_tokens(values, name)
            return values.cast(pa.int64()) if pa.types.is_null(values.type) else values
        own = lengths_of(column)
        if (differs := own != self._lengths).any():
            row = differs.argmax()
            raise ValueError(
                f"column {name!r} has {own[row]:,} values in a row where {tokens!r} has "
                f"{self._lengths[row]:,} tokens; if it is not per token, pass "
                f"per_sequence=[{name!r}] or drop it"
            )
        if name == LABELS:
            columns.check_labels(values)
        return values

    def pack(self, rows: np.ndarray) -> tuple[pa.Table, Counts]:
        """Pack these rows as one window."""
        options = self._options
        window = lay_out(self._lengths[rows], options)
        if window.counts.tokens > MAX_WINDOW_TOKENS:
            raise ValueError(
                f"a window holds {window.counts.tokens:,} tokens, and the limit is "
                f"{MAX_WINDOW_TOKENS:,}; lower window={options.window}"
            )
        order, bounds = window.plan.order, window.plan.offsets
        sources, seq_lengths = rows[window.rows], window.lengths[order]
        token_offsets = offsets_of(seq_lengths)
        targets = np.empty_like(order)
        targets[order] = token_offsets[:-1]
        starts = self._offsets[sources] + window.skips
        ascending = np.argsort(starts, kind="stable")
        runs = starts[ascending], window.lengths[ascending], targets[ascending]

        packed = {}
        for name, values in self._values.items():
            if name in self._per_token:
                packed[name] = _lists(token_offsets[bounds], gather(values, *runs))
            else:
                packed[name] = _lists(bounds, take(values, sources[order]))
        packed[SEQ_LENGTHS] = _lists(bounds, pa.array(seq_lengths.astype(np.int32)))
        if options.align > 1:
            packed[SEQ_ALIGN] = np.full(window.plan.num_packs, options.align, np.int32)

        counts = window.counts
        if counts.overlong and options.overlong == "truncate":
            truncated = rows[self._lengths[rows] > options.capacity]
            counts = counts._replace(unlabelled=self._unlabelled(truncated))
        return pa.table(packed), counts

    def _unlabelled(self, truncated: np.ndarray) -> int:
        """How many sequences have labels, or set bits in a mask, only in the part cut off."""
        capacity, rows = self._options.capacity, set()
        for name in sorted(self._per_token):
            masks, nested = is_mask(name), is_list(self._values[name].type)
            if masks and nested:
                raise ValueError(
                    f'column {name!r} is a 2-D mask, of which overlong="truncate" would cut only '
                    'one side; drop the column, or pass overlong="drop"'
                )
            for row in truncated if masks or (name == LABELS and not nested) else ():
                values = self._table[name][row].values.to_numpy(zero_copy_only=False)
                scored = values != (0 if masks else IGNORED)
                # Nothing predicts a first token, so its label does not count.
                if scored[capacity:].any() and not scored[1:capacity].any():
                    rows.add(row)
        return len(rows)


def _lists(offsets: np.ndarray, values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
