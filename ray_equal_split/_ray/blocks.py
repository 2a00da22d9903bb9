"""Blocks: Arrow tables or pandas frames, and references to them."""

import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data.block import BlockAccessor

from .._common.arrow import take_rows
from .fit import advice, internals, newer_attribute
from .monitoring import this_worker

# Ray keeps an object of under 100 KB in its owner's heap. We know only roughly how large one is.
_SURELY_INLINE_BYTES = 50_000


@dataclass(frozen=True)
class Block:
    """What the coordinator knows of a block. The data stays with Ray."""

    ref: Any
    rows: int
    nbytes: int
    node: str | None = None
    task: int | None = None  # The place, among its operator's tasks, of the one that made it.

    @property
    def is_in_store(self) -> bool:
        """Whether it may be in the object store, and so be lost with a node."""
        return self.nbytes >= _SURELY_INLINE_BYTES


def ticket_for(holder: Any) -> Any:
    """What to send in place of a value that holds a reference.

    Ray counts each reference that is sent, which takes the sender about 0.1 ms and can leave 0.5 KB
    there for good. It also never frees a small object if another process drops it last. A ticket
    is not counted, so the sender must keep `holder` until the receiver has fetched the object.
    """
    return _uncounted(holder) or holder


def redeemed(ticket: Any) -> Any:
    """The value that a ticket stands for."""
    return pickle.loads(ticket) if isinstance(ticket, bytes) else ticket


@advice("sending blocks to many ranks quickly and in bounded memory")
def _uncounted(holder: Any) -> bytes:
    """Plain pickling would pin the object for ever."""
    context = this_worker().get_serialization_context()
    context.set_in_band_serialization()
    try:
        return ray.cloudpickle.dumps(holder)
    finally:
        context.get_and_clear_contained_object_refs()
        context.set_out_of_band_serialization()


@internals()
def blocks_in(bundle: Any) -> list[Block]:
    blocks = []
    for entry in bundle.blocks:
        about = entry.metadata
        task = about.exec_stats.task_idx if about.exec_stats else None
        blocks.append(Block(entry.ref, about.num_rows, about.size_bytes, None, task))
    return blocks


@advice("locality")
def nodes_of(blocks: list[Block]) -> dict[Any, str]:
    """A node that holds each block, by its reference. It is a hint, not worth a long wait."""
    with contextlib.suppress(ray.exceptions.RayError):
        found = ray.experimental.get_object_locations([block.ref for block in blocks], 5000)
        return {ref: place["node_ids"][0] for ref, place in found.items() if place["node_ids"]}
    return {}


@advice("locality")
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
    blocks = [block for block in blocks if len(block)] or blocks[-1:]
    builder = BlockAccessor.for_block(blocks[0]).builder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


def to_arrow(block: Any) -> pa.Table:
    return BlockAccessor.for_block(block).to_arrow()


def slice_rows(block: Any, start: int, stop: int) -> Any:
    if isinstance(block, pa.Table):  # Making Ray's accessor takes longer than the slice itself.
        return block.slice(start, stop - start)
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


@internals()
def unwrap_finalized(finalized: Any) -> Any:
    """The batch that Ray's `_finalize_fn` has returned.

    Newer versions wrap it together with a function, which must run in the thread that uses the
    batch.
    """
    from ray.data._internal.block_batching import interfaces

    wrapper = newer_attribute(interfaces, "FinalizedData")
    if wrapper is None or not isinstance(finalized, wrapper):
        return finalized
    if finalized.on_consume:
        finalized.on_consume()
    return finalized.data


def without_pinning(collate: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The two steps of a `_collate_fn`: collating, and then pinning the batch's memory.

    Ray pins a batch only if all its values are tensors, so we take others out between the two.
    """
    return (collate and _unwrapped(collate)) or (collate, lambda batch: batch)


@advice("pinning batches that hold plain numbers")
def _unwrapped(collate: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    from ray.data import collate_fn

    wrapper = newer_attribute(collate_fn, "_PinMemoryCollateFnWrapper")
    if wrapper is None or not isinstance(collate, wrapper):
        return None
    return collate._collate_fn, wrapper(lambda batch: batch)


def resolve_batch_format(given: str | None) -> str | None:
    """The format that `iter_batches` means by this name. An unknown one is Ray's own error."""
    name = "numpy" if given == "default" else given
    if name not in ("numpy", "pyarrow"):
        BlockAccessor.for_block(pa.table({})).to_batch_format(name)
    return name


@dataclass(frozen=True)
class Reiterable:
    """An iterable of which each loop gets a new iterator from `start`."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def order_hash(block: Any) -> int:
    """A quick hash of three rows, which another order of the block would change."""
    try:
        rows = to_arrow(pick_rows(block, np.arange(3) * (len(block) - 1) // 2))
        return zlib.crc32(b"".join(batch.serialize() for batch in rows.to_batches()))
    except (pa.ArrowException, TypeError, ValueError):  # Python objects that Arrow cannot hold.
        return 0
