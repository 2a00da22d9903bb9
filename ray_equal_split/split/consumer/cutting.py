"""Cuts a split's own rows out of the blocks that it has fetched, and marks its padding rows.

The mark is a boolean column, so it follows its rows through batching and shuffling. If the user
has named no `padding_column`, the column has a name of ours, and goes when a batch is handed out.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from ..._common.names import MARKS_REPEATS
from ..._common.repeats import with_repeats
from ..._ray.blocks import pick_rows, slice_rows
from ..dealing.lanes import Lanes
from ..errors import SplitError
from ..messages import Span

OWN_MARK = "__ray_equal_split_repeat"


class Share(NamedTuple):
    """What a split takes of a span."""

    span: Span
    rows: range | np.ndarray  # Of its block.
    repeats: np.ndarray | bool  # For each of those, or for all.


def shares_of(spans: list[Span], lanes: Lanes | None, shard: int, first: int) -> Iterator[Share]:
    """Those that hold a row. Under `lanes`, the spans go on from row `first` of the loop."""
    for span in spans:
        share = Share(span, span.rows, span.padding)
        if lanes and lanes.layout.shards > 1:
            places, repeats = lanes.pick(shard, first, len(span.rows))
            share = Share(span, span.rows.start + places, repeats | span.padding)
        first += len(span.rows)
        if len(share.rows):
            yield share


def cut(block: Any, share: Share, padding_column: str | None) -> Any:
    """The share's rows, as a block. Consecutive rows are not copied."""
    span, rows, repeats = share
    if len(block) != span.block_rows:
        raise SplitError(
            f"a block of {span.block_rows:,} rows was lost and rebuilt with {len(block):,}; "
            "equal splits need stages that give the same rows when Ray runs them again"
        )
    if not (isinstance(rows, range) and rows.step == 1):
        block = pick_rows(block, np.asarray(rows))
    elif len(rows) < len(block):
        block = slice_rows(block, rows.start, rows.stop)
    return _marked(block, padding_column, repeats) if padding_column else block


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
