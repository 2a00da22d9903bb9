"""Arithmetic for values that lie end to end in one array, and for dividing a count equally."""

from typing import Any

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run starts when runs of these lengths are laid end to end, and then the end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def sums_of(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The sum of each run of whole numbers or booleans. A run may be empty."""
    return np.diff(offsets_of(values)[offsets_of(lengths)])


def ceil_div(total: Any, size: Any) -> Any:
    """The quotient, rounded up. It is exact for whole numbers of any size, and takes arrays."""
    return -(-total // size)


def nth_share(total: int, number: int, count: int) -> tuple[int, int]:
    """The start and stop of one of `count` nearly equal runs, which together are `total` long."""
    return total * number // count, total * (number + 1) // count


def whole_steps(rows: int, step: int, remainder: str) -> int:
    """How many steps of `step` rows there are, with a last short one dropped or padded."""
    return ceil_div(rows, step) if remainder == "pad" else rows // step
