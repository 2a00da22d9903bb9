"""Cuts a block of heavy rows into a *cutout* for each shard, on the node that holds the block.

Ray moves only whole objects. A block of 128 MB of images holds the rows of many ranks, so without
this every node would fetch every block to use a small part of it.
"""

from dataclasses import replace
from typing import Any

import ray

from ..._ray import Block, order_hash, pick_rows
from ..dealing.lanes import Lanes
from ..messages import Cutout, Span

# A cutout is an object for the coordinator to track, so it has to be worth that. With more shards
# there are more cutouts in each second, and so each must be larger.
_LEAST_BYTES, _LEAST_BYTES_PER_SHARD = 128 * 2**10, 4 * 2**10
_MOST_WASTE = 1.25  # What the shards may fetch of an uncut block, over what they use of it.


def cutouts_of(span: Span, block: Block, lanes: Lanes) -> dict[int, Span]:
    """For each shard that needs a row of `span`, its own span. Nothing, if cutting does not pay."""
    shards = lanes.layout.shards
    least = max(_LEAST_BYTES, _LEAST_BYTES_PER_SHARD * shards)
    if shards == 1 or lanes.own_rows * block.nbytes <= least * block.rows:
        return {}
    stop = span.place + len(span.rows)
    readers = [n for n in range(shards) if lanes.finder(n, span.dealt)(span.place) < stop]
    is_wasteful = len(readers) * block.rows > _MOST_WASTE * len(span.rows)
    if not (is_wasteful and block.nbytes > least * len(readers) > 0):
        return {}
    task = _cut.options(num_returns=len(readers))
    refs: Any = task.remote(block.ref, replace(span, ref=None), lanes, readers)
    cutout = replace(span, block_bytes=span.nbytes // len(readers), is_cutout=True)
    refs = refs if len(readers) > 1 else [refs]
    return {shard: replace(cutout, ref=ref) for shard, ref in zip(readers, refs, strict=True)}


@ray.remote(num_cpus=0)
def _cut(block: Any, span: Span, lanes: Lanes, readers: list[int]) -> Any:
    """Ray runs a task where its largest argument lies. A rebuilt block is refused by the splits."""
    whole, is_intact = (len(block), order_hash(block)), len(block) == span.block_rows
    cutouts = [
        Cutout(pick_rows(block, span.pick(lanes, shard)[0]) if is_intact else None, *whole)
        for shard in readers
    ]
    return cutouts if len(cutouts) > 1 else cutouts[0]
