"""Turns a window's rows into items that each fit a pack."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..._common.runs import ceil_div, offsets_of, ranges, sums_of
from ..options import PackOptions


class Groups(NamedTuple):
    """The sequences of rows that may each hold several."""

    counts: np.ndarray  # For each row.
    parts: np.ndarray  # Their lengths, for all rows end to end.
    shared: np.ndarray  # What each of those can take from the one before it.

    def take(self, rows: np.ndarray) -> "Groups":
        own = ranges(offsets_of(self.counts)[rows], self.counts[rows])
        return Groups(self.counts[rows], self.parts[own], self.shared[own])


@dataclass(frozen=True, eq=False)
class Sizes:
    """All that planning needs to know of some rows."""

    lengths: np.ndarray
    budgets: Mapping[str, np.ndarray] = field(default_factory=dict)  # What each row uses.
    groups: Groups | None = None
    padded: np.ndarray | None = None  # Whether each row came with padding.

    def take(self, rows: np.ndarray) -> "Sizes":
        budgets = {name: uses[rows] for name, uses in self.budgets.items()}
        padded = None if self.padded is None else self.padded[rows]
        return Sizes(self.lengths[rows], budgets, self.groups and self.groups.take(rows), padded)


class Items(NamedTuple):
    """What goes into packs whole: a sequence, a piece of one, or a group.

    Item `i` comes from input row `rows[i]`. It is one sequence, or `group_sizes[i]` of them.
    Sequence `j` is `lengths[j]` tokens of its row, after the row's first `skips[j]`. It begins
    with `shared[j]` more, which it takes from the sequence before it.
    """

    rows: np.ndarray
    group_sizes: np.ndarray | None
    skips: np.ndarray
    lengths: np.ndarray
    shared: np.ndarray
    overlong: int = 0  # Rows that did not fit as they were.

    def per_item(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce a value for each sequence to one for each item."""
        if self.group_sizes is None or not len(values):
            return values
        return operation.reduceat(values, offsets_of(self.group_sizes)[:-1])


def aligned(lengths: np.ndarray, options: PackOptions) -> np.ndarray:
    return lengths if options.align == 1 else lengths + -lengths % options.align


def cut_to_fit(sizes: Sizes, options: PackOptions) -> Items:
    """The items that remain, none empty and none overlong."""
    if sizes.groups:
        return _cut_groups(sizes, sizes.groups, options)
    lengths, capacity = sizes.lengths, options.capacity
    over = _overlong(lengths, sizes, options)
    if options.overlong == "split":
        pieces = ceil_div(lengths, capacity)
        rows = np.repeat(np.arange(len(lengths)), pieces)
        skips = ranges(np.zeros_like(pieces), pieces) * capacity
    else:
        rows = np.flatnonzero((lengths > 0) & ~over if options.overlong == "drop" else lengths)
        skips = np.maximum(0, lengths[rows] - capacity) * (options.overlong == "truncate_left")
    kept = np.minimum(lengths[rows] - skips, capacity)
    return Items(rows, None, skips, kept, 0 * kept, int(over.sum()))


def end_to_end(sizes: Sizes, options: PackOptions) -> Items:
    """The rows in their order, cut wherever a pack is full."""
    if sizes.groups:
        raise ValueError(
            'algorithm="concat" would separate the sequences in part_lengths; use "ffd" or "tight"'
        )
    rows = np.flatnonzero(sizes.lengths)
    starts = offsets_of(aligned(sizes.lengths[rows], options))
    edges = np.union1d(starts, np.arange(0, starts[-1], options.capacity))
    places = starts.searchsorted(edges[:-1], "right") - 1
    rows, skips = rows[places], edges[:-1] - starts[places]
    kept = np.minimum(np.diff(edges), sizes.lengths[rows] - skips)
    return Items(rows, None, skips, kept, 0 * kept)


def _overlong(positions: np.ndarray, sizes: Sizes, options: PackOptions) -> np.ndarray:
    """Which rows fit no pack as they are. Raises for one that `overlong` has no way with."""
    over, capacity = positions > options.capacity, options.capacity
    if options.overlong == "error" and over.any():
        what = "group" if sizes.groups else "sequence"
        choices = '"truncate" or "drop"' if sizes.groups else '"truncate", "split" or "drop"'
        note = f" ({capacity} at align={options.align})" if capacity < options.max_length else ""
        raise ValueError(
            f"{what} of {positions.max():,} tokens in column {options.column!r} exceeds "
            f"max_length={options.max_length}{note}; pass overlong={choices}"
        )
    too_long = over.copy()
    for name, most in options.budgets.items():
        uses = sizes.budgets[name] * (sizes.lengths > 0)
        if options.overlong != "drop" and uses.max(initial=0) > most:
            raise ValueError(
                f"a row has {uses.max():,} in column {name!r}, which exceeds its budget of "
                f'{most:,}; raise that, or pass overlong="drop"'
            )
        if options.overlong != "drop" and (stuck := too_long & (uses > 0)).any():
            raise ValueError(
                f"a row of {positions[stuck].max():,} tokens exceeds max_length="
                f"{options.max_length}, and cannot be cut, since its tokens must match its "
                f'{name!r}; raise max_length, or pass overlong="drop"'
            )
        over |= uses > most
    return over


def _cut_groups(sizes: Sizes, groups: Groups, options: PackOptions) -> Items:
    counts, parts, shared = groups
    shared = shared * options.share_prefix
    capacity, bounds = options.capacity, offsets_of(counts)
    own = aligned(parts - shared, options)
    positions = sums_of(own, counts)
    if options.algorithm == "bucket" and len(parts):  # There each part is as wide as the longest.
        filled = counts > 0
        positions[filled] = np.maximum.reduceat(own, bounds[:-1][filled]) * counts[filled]
    over = _overlong(positions, sizes, options)
    most = min(options.max_sequences or capacity, capacity // options.align)
    if options.overlong != "drop" and counts.max(initial=0) > most:
        raise ValueError(
            f"a group of {counts.max():,} sequences cannot be separated, and a pack holds at most "
            f'{most:,}; raise max_sequences or max_length, or pass overlong="drop"'
        )
    over |= counts > most
    starts = offsets_of(parts)
    skips = starts[:-1] - np.repeat(starts[bounds[:-1]], counts)
    lengths = parts.copy()
    for row in np.flatnonzero(over) if options.overlong != "drop" else ():
        group = slice(bounds[row], bounds[row + 1])
        if options.overlong == "split":
            raise ValueError(
                f"a group of {positions[row]:,} tokens exceeds max_length={options.max_length}, "
                'and overlong="split" would separate it; pass overlong="truncate" or "drop"'
            )
        lengths[group], shared[group] = _truncated(parts[group], shared[group], options)
        skips[group] += (parts[group] - lengths[group]) * (options.overlong == "truncate_left")
    kept = (sizes.lengths > 0) & ~(over & (options.overlong == "drop"))
    rows, inside = np.flatnonzero(kept), np.repeat(kept, counts)
    skips = (skips + shared)[inside]
    lengths = (lengths - shared)[inside]
    return Items(rows, counts[rows], skips, lengths, shared[inside], int(over.sum()))


def _truncated(
    parts: np.ndarray, shared: np.ndarray, options: PackOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of an overlong group's sequences once it fits, and what each then shares."""

    def excess(limit: int) -> int:
        stored = aligned(np.maximum(1, np.minimum(parts, limit) - shared), options)
        taken = stored.max() * len(stored) if options.algorithm == "bucket" else stored.sum()
        return int(taken) - options.capacity

    longest = int(parts.max())
    if shared.any() and options.overlong == "truncate_left":
        # Sequences go on beginning alike only if they all lose the same tokens.
        if (cut := excess(longest)) < shared[1:].min():
            return parts - cut, np.maximum(0, shared - cut)
        shared = 0 * shared
    # The longest are cut to one length, and the short ones stay whole.
    lengths = np.minimum(parts, bisect.bisect_right(range(1, longest + 1), 0, key=excess))
    return lengths, np.minimum(shared, lengths - 1)
