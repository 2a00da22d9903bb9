"""Cut a stream of blocks into batches. The result depends on the rows alone, not on the blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from ray.data.block import BlockAccessor

from .._ray import concat


def rebatch(blocks: Iterable[Any], size: int) -> Iterator[Any]:
    """Blocks of `size` rows, and then the rest. Arrow rows are not copied."""
    parts: list[Any] = []
    missing = size
    for block in blocks:
        start, stop = 0, len(block)
        while start < stop:
            rows = min(missing, stop - start)
            parts.append(block if rows == stop else _slice(block, start, start + rows))
            start, missing = start + rows, missing - rows
            if not missing:
                yield concat(parts)
                parts, missing = [], size
    if parts:
        yield concat(parts)


def shuffle(blocks: Iterable[Any], buffer: int, seed: int | Sequence[int]) -> Iterator[Any]:
    """Draw rows at random from a buffer that holds at least `buffer` rows until the stream ends."""
    random = np.random.default_rng(seed)
    parts: list[Any] = []
    for block in rebatch(blocks, -(-buffer // 2)):
        parts.append(block)
        if (spare := sum(map(len, parts)) - buffer) > 0:
            mixed = _permuted(concat(parts), random)
            yield _slice(mixed, 0, spare)
            parts = [_slice(mixed, spare, len(mixed))]
    if parts:
        yield _permuted(concat(parts), random)


def _permuted(block: Any, random: np.random.Generator) -> Any:
    return BlockAccessor.for_block(block).take(random.permutation(len(block)))


def _slice(block: Any, start: int, stop: int) -> Any:
    return BlockAccessor.for_block(block).slice(start, stop, copy=False)
