"""Blocks: Arrow tables or pandas frames, and references to them."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import BlockAccessor

from .._arrow import take_rows
from .fit import internals, newer_attribute

with internals():
    from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder


@dataclass(frozen=True)
class Block:
    """What the coordinator knows of a block. The data stays in the object store."""

    ref: Any
    rows: int
    nbytes: int
    node: str | None = None
    task: int | None = None  # The place, among its operator's tasks, of the one that made it.


def blocks_in(bundle: Any) -> list[Block]:
    blocks = []
    for entry in bundle.blocks:
        about = entry.metadata
        task = about.exec_stats.task_idx if about.exec_stats else None
        blocks.append(Block(entry.ref, about.num_rows, about.size_bytes, task=task))
    return blocks


@internals()
def is_on_this_node(block: Block) -> bool:
    (place,) = ray.experimental.get_local_object_locations([block.ref]).values()
    return ray.get_runtime_context().get_node_id() in place["node_ids"]


def concat(blocks: list[Any]) -> Any:
    """One block of the rows of `blocks`, in order, whatever their kinds and schemas."""
    if len(blocks) == 1:
        return blocks[0]
    if all(isinstance(b, pa.Table) and b.schema == blocks[0].schema for b in blocks):
        return pa.concat_tables(blocks)
    if len({type(block) for block in blocks}) > 1:
        blocks = [to_arrow(block) for block in blocks]
    builder = DelegatingBlockBuilder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


def to_arrow(block: Any) -> pa.Table:
    return BlockAccessor.for_block(block).to_arrow()


def slice_rows(block: Any, start: int, stop: int) -> Any:
    return BlockAccessor.for_block(block).slice(start, stop, copy=False)


def pick_rows(block: Any, rows: np.ndarray) -> Any:
    try:
        return BlockAccessor.for_block(block).take(rows)
    except pa.ArrowNotImplementedError:
        return take_rows(block, rows)


def iter_rows(blocks: Iterable[Any]) -> Iterator[Any]:
    for block in blocks:
        yield from BlockAccessor.for_block(block).iter_rows(public_row_format=True)


def rebatch(blocks: Iterable[Any], size: int) -> Iterator[Any]:
    """Blocks of `size` rows, and then the rest. Arrow rows are not copied."""
    parts: list[Any] = []
    missing = size
    for block in blocks:
        start, stop = 0, len(block)
        while start < stop:
            rows = min(missing, stop - start)
            parts.append(block if rows == stop else slice_rows(block, start, start + rows))
            start, missing = start + rows, missing - rows
            if not missing:
                yield concat(parts)
                parts, missing = [], size
    if parts:
        yield concat(parts)


def unwrap_finalized(finalized: Any) -> Any:
    """The batch in a `_finalize_fn` result. Newer Rays add a hook for the caller's thread."""
    from ray.data._internal.block_batching import interfaces

    wrapper = newer_attribute(interfaces, "FinalizedData")
    if wrapper is None or not isinstance(finalized, wrapper):
        return finalized
    if finalized.on_consume:
        finalized.on_consume()
    return finalized.data


@internals()
def without_pinning(collate: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The two steps of a `_collate_fn`. Ray pins a batch only if all its values are tensors."""
    if type(collate).__name__ != "_PinMemoryCollateFnWrapper":
        return collate, lambda batch: batch
    return collate._collate_fn, type(collate)(lambda batch: batch)


def order_hash(block: Any) -> int:
    """A quick hash of three rows, which another order of the block would change."""
    try:
        rows = to_arrow(pick_rows(block, np.arange(3) * (len(block) - 1) // 2))
        return zlib.crc32(b"".join(batch.serialize() for batch in rows.to_batches()))
    except (pa.ArrowException, TypeError, ValueError):  # Python objects that Arrow cannot hold.
        return 0
