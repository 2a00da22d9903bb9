"""The local shuffle. Its result depends on the rows alone, not on the blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._common.runs import ceil_div
from ..._ray import concat, pick_rows, rebatch, slice_rows


def shuffle(blocks: Iterable[Any], buffer: int, seed: int | Sequence[int]) -> Iterator[Any]:
    """Draw rows at random from a buffer that holds at least `buffer` rows until the stream ends."""
    random = np.random.default_rng(seed)
    parts: list[Any] = []
    for block in rebatch(blocks, ceil_div(buffer, 2)):
        parts.append(block)
        if (spare := sum(map(len, parts)) - buffer) > 0:
            mixed = _permuted(concat(parts), random)
            yield slice_rows(mixed, 0, spare)
            parts = [slice_rows(mixed, spare, len(mixed))]
    if parts:
        yield _permuted(concat(parts), random)


def _permuted(block: Any, random: np.random.Generator) -> Any:
    return pick_rows(block, random.permutation(len(block)))
