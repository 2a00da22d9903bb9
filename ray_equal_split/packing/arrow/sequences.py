"""Moves the rows of a window into their packs."""

import numpy as np
import pyarrow as pa

from ..._common.arrow import is_list, is_mask, take, values_of, whole
from ..._common.names import (
    GROUP_SIZES,
    IGNORED,
    LABELS,
    PART_LENGTHS,
    SEQ_ALIGN,
    SEQ_LENGTHS,
    SEQ_SHARED,
    SKIPPED,
)
from ..._common.runs import offsets_of, ranges
from ..._common.tokenizers import tokenizer_metadata, with_tokenizer
from ..counts import Counts
from ..options import PackOptions
from ..planning.cutting import Items, Sizes
from ..planning.window import lay_out
from . import columns
from .gather import gather, is_plain
from .sizes import has_groups, is_per_token, sizes_of

# An Arrow `list` has 32-bit offsets.
MAX_WINDOW_TOKENS = 2**31 - 1


class Sequences:
    """A prepared table, checked and opened up so that any of its rows can be packed."""

    def __init__(self, table: pa.Table, options: PackOptions) -> None:
        self._options = options
        self._sizes = sizes_of(table, options)
        self._offsets = offsets_of(self._sizes.lengths)
        if has_groups(table, options):
            if GROUP_SIZES in table.column_names:
                raise ValueError(f"packs of groups get a column {GROUP_SIZES!r}; rename your own")
            table = table.drop_columns(PART_LENGTHS)
        if options.share_prefix and SEQ_SHARED in table.column_names:
            raise ValueError(f"share_prefix=True adds a column {SEQ_SHARED!r}; rename your own")
        self._table = table
        self._per_token = {n for n in table.column_names if is_per_token(n, table[n], options)}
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
        columns.check_per_token(name, column, tokens, self._sizes.lengths)
        if name == LABELS:
            columns.check_labels(values)
        return values

    def pack(self, rows: np.ndarray) -> tuple[pa.Table, Counts]:
        """Pack these rows as one window."""
        options, sizes = self._options, self._sizes.take(rows)
        window = lay_out(sizes, options)
        if window.counts.tokens > MAX_WINDOW_TOKENS:
            raise ValueError(
                f"a window holds {window.counts.tokens:,} tokens, and the limit is "
                f"{MAX_WINDOW_TOKENS:,}; lower window={options.window}"
            )
        # Items and sequences are the same, unless rows hold groups.
        cut, items, item_bounds = window.items, window.plan.order, window.plan.offsets
        item_rows = rows[cut.rows]
        order, bounds, row_starts = items, item_bounds, self._offsets[item_rows]
        if (groups := cut.group_sizes) is not None:
            order = ranges(offsets_of(groups)[items], groups[items])
            bounds = offsets_of(groups[items])[bounds]
            row_starts = np.repeat(row_starts, groups)
        seq_lengths = cut.lengths[order]
        token_offsets = offsets_of(seq_lengths)
        targets = np.empty_like(order)
        targets[order] = token_offsets[:-1]
        starts = row_starts + cut.skips
        ascending = np.argsort(starts, kind="stable")
        runs = starts[ascending], cut.lengths[ascending], targets[ascending]

        packed = {}
        for name, values in self._values.items():
            if name in self._per_token:
                packed[name] = _lists(token_offsets[bounds], gather(values, *runs))
            elif name == SKIPPED and groups is None:
                skipped = values.to_numpy()[item_rows] + cut.skips
                packed[name] = _lists(item_bounds, pa.array(skipped[items]))
            else:
                packed[name] = _lists(item_bounds, take(values, item_rows[items]))
        packed[SEQ_LENGTHS] = _lists(bounds, pa.array(seq_lengths.astype(np.int32)))
        if groups is not None:
            packed[GROUP_SIZES] = _lists(item_bounds, pa.array(groups[items].astype(np.int32)))
        if options.share_prefix:
            packed[SEQ_SHARED] = _lists(bounds, pa.array(cut.shared[order].astype(np.int32)))
        if options.align > 1:
            packed[SEQ_ALIGN] = np.full(window.plan.num_packs, options.align, np.int32)

        counts = window.counts
        if counts.overlong and options.overlong.startswith("truncate"):
            counts = counts._replace(unlabelled=self._unlabelled(cut, sizes, starts))
        tokenizer = tokenizer_metadata(self._table.field(options.column))
        return with_tokenizer(pa.table(packed), options.column, tokenizer), counts

    def _unlabelled(self, cut: Items, sizes: Sizes, starts: np.ndarray) -> int:
        """How many sequences have labels, or set bits in a mask, only in the part cut off."""
        kept = sizes.take(cut.rows)
        before = kept.groups.parts if kept.groups else kept.lengths
        starts, lengths = starts - cut.shared, cut.lengths + cut.shared
        from_left = self._options.overlong == "truncate_left"
        found = set()
        for name in sorted(self._per_token):
            values, masks = self._values[name], is_mask(name)
            if masks and is_list(values.type):
                raise ValueError(
                    f'column {name!r} is a 2-D mask, of which overlong="truncate" would cut only '
                    'one side; drop the column, or pass overlong="drop"'
                )
            says_what_is_scored = masks or (name == LABELS and not is_list(values.type))
            for i in np.flatnonzero(lengths < before) if says_what_is_scored else ():
                skip = (before[i] - lengths[i]) * from_left
                scored = values.slice(starts[i] - skip, before[i]).to_numpy() != (
                    0 if masks else IGNORED
                )
                # Nothing predicts a first token, so its label does not count.
                if scored[1:].any() and not scored[skip + 1 : skip + lengths[i]].any():
                    found.add(i)
        return len(found)


def _lists(offsets: np.ndarray, values: pa.Array) -> pa.ListArray:
    return pa.ListArray.from_arrays(offsets.astype(np.int32), values)
