"""Cuts a split's own rows out of the blocks that it has fetched."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..._common.names import MARKS_REPEATS
from ..._ray.blocks import pick_rows, slice_rows
from ..dealing.lanes import Lanes
from ..errors import SplitError
from ..messages import Span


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
    is_table = isinstance(block, pa.Table)
    flags = np.full(len(block), repeats)
    if name in (block.column_names if is_table else block.columns):
        raise SplitError(f"padding_column={name!r} is already a column; pick another name")
    if not is_table:
        return block.assign(**{name: flags})
    return block.append_column(pa.field(name, pa.bool_(), metadata={MARKS_REPEATS: b""}), [flags])
