"""Bin packing on lengths: arrays in, arrays out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..._common.checks import one_of, whole_number
from ..options import BIN_PACKING, PackOptions

# The most room that `"tight"` fills by subset sum, which needs a table of this size.
MAX_EXACT_ROOM = 1 << 16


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
    lengths: ArrayLike,
    max_length: int,
    *,
    algorithm: str = "ffd",
    max_sequences: int | None = None,
    budgets: Mapping[str, tuple[ArrayLike, int]] | Sequence[tuple[ArrayLike, int]] | None = None,
) -> PackPlan:
    """Put every sequence in a pack of at most `max_length` tokens and `max_sequences` sequences.

    `"ffd"` is first-fit decreasing, with ties in input order. `"tight"` fills each pack exactly
    where it can, and never needs more packs than `"ffd"`. Each of `budgets` is what every sequence
    uses of something else, and the most of it that a pack may hold.

    >>> plan_packs([12, 9, 9, 2], 20).tolist()
    [[0, 3], [1, 2]]
    >>> plan_packs([12, 9, 9, 2], 20, budgets={"images": ([2, 0, 0, 1], 2)}).tolist()
    [[0], [1, 2, 3]]
    """
    one_of("algorithm", algorithm, BIN_PACKING)
    options = PackOptions(max_length, algorithm=algorithm, max_sequences=max_sequences)
    lengths = as_array("lengths", lengths)
    named = budgets.items() if isinstance(budgets, Mapping) else enumerate(budgets or ())
    limits = [_checked_budget(f"budgets[{name!r}]", pair, len(lengths)) for name, pair in named]
    plan = _plan_tokens(lengths, options)
    if all(plan.totals(uses).max(initial=0) <= most for uses, most in limits):
        return plan
    from .budgets import plan_within

    limits += [(np.ones_like(lengths), max_sequences)] if max_sequences else []
    order, offsets = plan_within([(lengths, options.capacity), *limits], algorithm == "tight")
    return replace(plan, order=order, offsets=offsets)


def _checked_budget(name: str, pair: Any, count: int) -> tuple[np.ndarray, int]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and np.ndim(pair[0]) == 1):
        raise TypeError(f"{name} must be (what each sequence uses, the most in a pack)")
    uses = as_array(name, pair[0])
    most = whole_number(name, pair[1], most=2**40)
    if len(uses) != count:
        raise ValueError(f"{name} has {len(uses):,} entries for {count:,} lengths")
    if count and not 0 <= uses[index := uses.view(np.uint64).argmax()] <= most:
        raise ValueError(f"{name}[{index}] is {uses[index]:,}, outside 0 to its budget of {most:,}")
    return uses, most


def _plan_tokens(lengths: np.ndarray, options: PackOptions) -> PackPlan:
    from .kernels import fill_packs

    ranked, sizes, counts = _histogram(lengths, options.capacity)
    count, tokens = len(ranked), int(sizes @ counts)

    def fill(exact_room: int) -> PackPlan:
        order = np.empty(count, np.int64)
        offsets = np.empty(count + 1, np.int64)
        limits = options.capacity, options.max_sequences or count
        packs = fill_packs(ranked, sizes, counts, *limits, exact_room, order, offsets)
        return PackPlan(order, offsets[: packs + 1], tokens, options.max_length)

    plan = fill(exact_room=0)
    if options.algorithm == "tight":
        # Filling exactly around a single long sequence can use up the middle lengths too soon, so
        # a second try places long ones until they take two fifths of the pack.
        for room in (options.capacity, options.capacity * 3 // 5):
            if (plan.num_packs - 1) * options.capacity >= tokens:  # One pack fewer could hold all.
                plan = min(plan, fill(min(room, MAX_EXACT_ROOM)), key=lambda p: p.num_packs)
    return plan


def as_array(name: str, lengths: ArrayLike) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat array of integers, got {array.dtype} of shape {array.shape}"
        )
    if len(array) >= 2**32:
        raise ValueError(f"cannot plan {len(array):,} lengths at once; the limit is 2**32 - 1")
    return np.require(array, np.int64, ["C", "W"])


def _histogram(lengths: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The indices by falling length, the distinct lengths in that order, and their counts."""
    from .kernels import counting_sort

    # Seen as unsigned, a negative length is too long as well, so one pass finds both.
    longest = int(lengths.view(np.uint64).max(initial=0))
    if longest > max_length:
        index = lengths.view(np.uint64).argmax()
        raise ValueError(
            f"lengths[{index}] is {lengths[index]:,}, outside 0 to max_length={max_length}"
        )
    if longest <= 16 * len(lengths):
        ranked = np.empty(len(lengths), np.uint32)
        sizes, counts = counting_sort(lengths, longest, ranked)
        return ranked, sizes, counts
    # Few, long sequences: a table with an entry per length would be mostly empty.
    negated, counts = np.unique(-lengths, return_counts=True)
    return np.argsort(-lengths, kind="stable").astype(np.uint32), -negated, counts
