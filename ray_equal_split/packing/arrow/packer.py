"""Packs an Arrow table."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from ..._common.arrow import as_lists, lengths_of, take, take_rows, take_runs, values_of
from ..._common.checks import known_options
from ..._common.names import ATTENTION_MASK, SKIPPED
from ..._common.runs import offsets_of, sums_of
from ..._common.tokenizers import tokenizer_metadata, with_tokenizer
from ..counts import Counts
from ..options import PackOptions
from ..planning.cutting import Sizes, aligned
from . import columns
from .sequences import Sequences
from .sizes import is_per_token, sizes_of, unpadded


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
        """The packs. What was left out or cut gets one warning."""
        packs, counts = self.pack(table)
        if counts.packs % (self.options.balance or 1):
            raise ValueError(
                f"{counts.sequences:,} sequences give {counts.packs:,} packs, which do not divide "
                f"among balance={self.options.balance} ranks, so some would take fewer steps and "
                "hang the job; for a step whose samples are fixed, use plan_step"
            )
        counts.warn(self.options)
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
        shuffled = None if order is None else Sequences(table, self.options)
        for start in range(0, max(len(table if order is None else order), 1), size):
            if shuffled and order is not None:
                yield shuffled.pack(order[start : start + size])
            else:
                window = table.slice(start, size)
                yield Sequences(window, self.options).pack(np.arange(len(window)))

    def with_parts(
        self, table: pa.Table, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> pa.Table:
        """The table, and after it a new row for the tokens `start` to `stop` of each of `rows`."""
        table = self.prepare(table)
        distinct, own = np.unique(rows, return_inverse=True)
        taken = take_rows(table, distinct)
        lengths = lengths_of(taken[self.options.column])
        sizes = np.maximum(0, np.minimum(stops, lengths[own]) - starts)
        firsts = offsets_of(lengths)[own] + np.minimum(starts, lengths[own])
        parts = {}
        for name, column in zip(taken.column_names, taken.columns, strict=True):
            if is_per_token(name, column, self.options):
                values = take_runs(values_of(column), firsts, sizes)
                parts[name] = pa.LargeListArray.from_arrays(offsets_of(sizes), values)
            else:
                parts[name] = starts if name == SKIPPED else take(column, own)
        return pa.concat_tables([table, pa.table(parts).cast(table.schema)])

    def check_names(self, names: list[str]) -> None:
        for name in (self.options.column, *self.options.per_sequence, *self.options.budgets):
            columns.check_present(names, name)
        if self.options.unpad:
            columns.check_present(names, ATTENTION_MASK)
        columns.check_unpacked(names)
        columns.check_distinct(names)

    def prepare(self, table: pa.Table) -> pa.Table:
        """The table with each per-token column as plain lists, whatever form it came in."""
        self.check_names(table.column_names)
        columns.check_tokenized(table, self.options.column)
        prepared = {
            name: as_lists(column) if is_per_token(name, column, self.options) else column
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        prepared[self.options.column] = columns.tokens_of(table, self.options.column)
        made = (
            unpadded(pa.table(prepared), self.options) if self.options.unpad else pa.table(prepared)
        )
        tokens = self.options.column
        return with_tokenizer(made, tokens, tokenizer_metadata(table.field(tokens)))

    def lengths(self, table: pa.Table) -> np.ndarray:
        """The positions that each row would take in a pack, with `align` and `share_prefix`."""
        sizes = self.sizes(table)
        if not (groups := sizes.groups):
            return aligned(sizes.lengths, self.options)
        return sums_of(aligned(groups.parts - groups.shared, self.options), groups.counts)

    def sizes(self, table: pa.Table) -> Sizes:
        """All that planning needs to know of the rows."""
        return sizes_of(self.prepare(table), self.options)

    def window_sizes(self, table: pa.Table, order: np.ndarray | None = None) -> list[Sizes]:
        """The `sizes` of each of the `windows`."""
        sizes, size = self.sizes(table), self.options.window
        rows = np.arange(len(table)) if order is None else order
        return [sizes.take(own) for own in np.split(rows, range(size, len(rows), size))]
