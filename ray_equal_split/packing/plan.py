"""Bin packing on lengths: arrays in, arrays out."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from .options import PackOptions


@dataclass(frozen=True, eq=False)
class PackPlan:
    """Pack `i` holds the sequences `order[offsets[i]:offsets[i + 1]]`."""

    order: np.ndarray
    offsets: np.ndarray
    tokens: int
    max_length: int

    @property
    def num_packs(self) -> int:
        return len(self.offsets) - 1

    @property
    def efficiency(self) -> float:
        """The share of all positions that hold a token."""
        return self.tokens / (self.num_packs * self.max_length) if self.num_packs else 1.0

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Each pack's sum of `values`, which has one entry per sequence."""
        return np.add.reduceat(values[self.order], self.offsets[:-1])

    def tolist(self) -> list[list[int]]:
        """The sequences of each pack."""
        return [self.order[a:b].tolist() for a, b in pairwise(self.offsets)]


def plan_packs(
    lengths: ArrayLike, max_length: int, *, algorithm: str = "ffd", max_sequences: int | None = None
) -> PackPlan:
    """Put every sequence in a pack of at most `max_length` tokens and `max_sequences` sequences.

    `"ffd"` is first-fit decreasing, with ties in input order. `"tight"` fills each pack exactly
    where it can, and never needs more packs than `"ffd"`.

    >>> plan_packs([12, 9, 9, 2], 20).tolist()
    [[0, 3], [1, 2]]
    """
    from .kernels import fill_packs

    options = PackOptions(max_length, algorithm=algorithm, max_sequences=max_sequences)
    ranked, sizes, counts = _histogram(_checked(lengths, max_length))
    tokens = int(sizes @ counts)
    problem = (ranked, sizes, counts, options.capacity, int(max_sequences or len(ranked)))
    order, offsets = fill_packs(*problem, False)
    if algorithm == "tight" and (len(offsets) - 2) * options.capacity >= tokens:
        order, offsets = min((order, offsets), fill_packs(*problem, True), key=lambda p: len(p[1]))
    return PackPlan(order, offsets, tokens, int(max_length))


def _checked(lengths: ArrayLike, max_length: int) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"lengths must be a flat array of integers, got {array.dtype} of shape {array.shape}"
        )
    array = np.require(array, np.int64, ["C", "W"])
    # Seen as unsigned, a negative length is too long as well, so one pass finds both.
    if int(array.view(np.uint64).max(initial=0)) > min(max_length, 2**62):
        index = int(array.view(np.uint64).argmax())
        raise ValueError(
            f"lengths[{index}] is {array[index]:,}, outside 0 to max_length={max_length}"
        )
    return array


def _histogram(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices by falling length, the distinct lengths in that order, and their counts."""
    from .kernels import counting_sort

    if lengths.max(initial=0) <= 16 * len(lengths):
        counts = np.bincount(lengths)
        sizes = np.flatnonzero(counts > 0)[::-1].copy()
        return counting_sort(lengths, counts), sizes, counts[sizes]
    # Few, long sequences: a table with an entry per length would be mostly empty.
    negated, counts = np.unique(-lengths, return_counts=True)
    return np.argsort(-lengths, kind="stable"), -negated, counts
