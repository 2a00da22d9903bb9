"""Index arithmetic for runs of values laid end to end."""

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


def whole_steps(rows: int, step: int, remainder: str) -> int:
    """How many steps of `step` rows there are, with a last short one dropped or padded."""
    whole, rest = divmod(rows, step)
    return whole + (rest > 0 and remainder == "pad")
