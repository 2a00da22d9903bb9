"""Cuts a split's own rows out of the blocks that it has fetched, and marks its padding rows.

The mark is a boolean column, so it follows its rows through batching and shuffling. If the user
has named no `padding_column`, the column has a name of ours, and goes when a batch is handed out.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from ..._common.names import MARKS_REPEATS
from ..._common.repeats import with_repeats
from ..._ray.blocks import concat, order_hash, pick_rows, slice_rows
from ..dealing.lanes import Lanes
from ..errors import SplitError
from ..messages import Span

OWN_MARK = "__ray_equal_split_repeat"
_LEAST_SLICE_BYTES = 32 * 2**10  # Shorter runs of rows are quicker to copy than to slice.


def own_rows(
    fetched: Any, span: Span, padding_column: str | None, lanes: Lanes | None = None, shard: int = 0
) -> Any:
    """A shard's rows of a span, as a block. `fetched` is what the span refers to."""
    block = fetched.block if span.is_cutout else fetched
    found = fetched.whole_rows if span.is_cutout else len(fetched)
    if found != span.block_rows:
        raise SplitError(
            f"a block of {span.block_rows:,} rows was lost and rebuilt with {found:,}; the stages "
            "of the Dataset must give the same rows when Ray runs them again, so seed any that "
            "are random"
        )
    is_padding: np.ndarray | bool = span.padding
    if lanes and lanes.layout.shards > 1:
        rows, is_padding = span.pick(lanes, shard)
        block = block if span.is_cutout else _rows_of(block, rows, span)
    elif span.rows.step > 1:
        block = pick_rows(block, np.asarray(span.rows))
    elif len(span.rows) < len(block):
        block = slice_rows(block, span.rows.start, span.rows.stop)
    return _marked(block, padding_column, is_padding) if padding_column else block


def _rows_of(block: Any, rows: np.ndarray, span: Span) -> Any:
    """Runs of consecutive rows are not copied, unless they are many and short."""
    starts = np.flatnonzero(rows[1:] - rows[:-1] != 1) + 1
    if len(starts) * _LEAST_SLICE_BYTES > len(rows) * span.block_bytes // span.block_rows:
        return pick_rows(block, rows)
    runs = pairwise([0, *starts.tolist(), len(rows)])
    return concat([slice_rows(block, int(rows[a]), int(rows[b - 1]) + 1) for a, b in runs])


def whole_hash(fetched: Any, span: Span) -> int:
    """Splits that share a block compare this, to notice if Ray has rebuilt it in another order."""
    return fetched.whole_hash if span.is_cutout else order_hash(fetched)


def _marked(block: Any, name: str, repeats: np.ndarray | bool) -> Any:
    flags = np.full(len(block), repeats)
    if name in _names(block):
        raise SplitError(f"padding_column={name!r} is already a column; pick another name")
    if not isinstance(block, pa.Table):
        return block.assign(**{name: flags})
    return block.append_column(pa.field(name, pa.bool_(), metadata={MARKS_REPEATS: b""}), [flags])


def formatted(block: Any, padding_column: str | None, batch_format: str | None) -> Any:
    """The batch that the user gets. From a table, `repeats_in` still tells its padding rows."""
    name = padding_column or OWN_MARK
    repeats = int(np.count_nonzero(block[name])) if name in _names(block) else 0
    batch = BlockAccessor.for_block(without_own_mark(block)).to_batch_format(batch_format)
    return with_repeats(batch, repeats)


def without_own_mark(block: Any) -> Any:
    if OWN_MARK not in _names(block):
        return block
    is_table = isinstance(block, pa.Table)
    return block.drop_columns(OWN_MARK) if is_table else block.drop(columns=OWN_MARK)


def _names(block: Any) -> list[str]:
    return block.column_names if isinstance(block, pa.Table) else list(block.columns)
