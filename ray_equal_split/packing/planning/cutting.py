"""Turns a window's rows into items that each fit a pack."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..._common.runs import offsets_of, ranges
from ..options import PackOptions


@dataclass(frozen=True, eq=False)
class Sizes:
    """All that planning needs to know of some rows."""

    lengths: np.ndarray
    budgets: Mapping[str, np.ndarray] = field(default_factory=dict)  # What each row uses.
    group_sizes: np.ndarray | None = None  # If rows hold several sequences: how many,
    parts: np.ndarray | None = None  # and their lengths, for all rows end to end.
    padded: np.ndarray | None = None  # Whether each row came with padding.
    shared: np.ndarray | None = None  # For each of `parts`, what it can take from the one before.

    def take(self, rows: np.ndarray) -> "Sizes":
        group_sizes = parts = shared = None
        if self.group_sizes is not None and self.parts is not None:
            group_sizes = self.group_sizes[rows]
            own = ranges(offsets_of(self.group_sizes)[rows], group_sizes)
            parts, shared = self.parts[own], None if self.shared is None else self.shared[own]
        budgets = {name: uses[rows] for name, uses in self.budgets.items()}
        padded = None if self.padded is None else self.padded[rows]
        return Sizes(self.lengths[rows], budgets, group_sizes, parts, padded, shared)


class Items(NamedTuple):
    """What goes into packs whole: a sequence, a piece of one, or a group. See `WindowPlan`."""

    rows: np.ndarray
    group_sizes: np.ndarray | None
    skips: np.ndarray
    lengths: np.ndarray
    overlong: int  # Rows that did not fit as they were.
    shared: np.ndarray | None = None

    def per_item(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce a value for each sequence to one for each item."""
        if self.group_sizes is None or not len(values):
            return values
        return operation.reduceat(values, offsets_of(self.group_sizes)[:-1])


def aligned(lengths: np.ndarray, options: PackOptions) -> np.ndarray:
    return lengths if options.align == 1 else lengths + -lengths % options.align


def cut_to_fit(sizes: Sizes, options: PackOptions) -> Items:
    """The items that remain, none empty and none overlong."""
    if sizes.group_sizes is not None:
        return _cut_groups(sizes, options)
    lengths, capacity = sizes.lengths, options.capacity
    over = _overlong(lengths, sizes, options)
    if options.overlong == "split":
        pieces = -(-lengths // capacity)
        rows = np.repeat(np.arange(len(lengths)), pieces)
        skips = ranges(np.zeros_like(pieces), pieces) * capacity
    else:
        rows = np.flatnonzero((lengths > 0) & ~over if options.overlong == "drop" else lengths)
        skips = np.maximum(0, lengths[rows] - capacity) * (options.overlong == "truncate_left")
    return Items(rows, None, skips, np.minimum(lengths[rows] - skips, capacity), int(over.sum()))


def end_to_end(sizes: Sizes, options: PackOptions) -> Items:
    """The rows in their order, cut wherever a pack is full."""
    if sizes.group_sizes is not None:
        raise ValueError(
            'algorithm="concat" would separate the sequences in part_lengths; use "ffd" or "tight"'
        )
    rows = np.flatnonzero(sizes.lengths)
    starts = offsets_of(aligned(sizes.lengths[rows], options))
    edges = np.union1d(starts, np.arange(0, starts[-1], options.capacity))
    places = starts.searchsorted(edges[:-1], "right") - 1
    rows, skips = rows[places], edges[:-1] - starts[places]
    return Items(rows, None, skips, np.minimum(np.diff(edges), sizes.lengths[rows] - skips), 0)


def _overlong(positions: np.ndarray, sizes: Sizes, options: PackOptions) -> np.ndarray:
    """Which rows fit no pack as they are. Raises for one that `overlong` has no way with."""
    over, capacity = positions > options.capacity, options.capacity
    if options.overlong == "error" and over.any():
        what = "sequence" if sizes.group_sizes is None else "group"
        choices = '"truncate", "split" or "drop"' if what == "sequence" else '"truncate" or "drop"'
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


def _cut_groups(sizes: Sizes, options: PackOptions) -> Items:
    counts, parts, capacity = sizes.group_sizes, sizes.parts, options.capacity
    assert counts is not None and parts is not None
    shared = np.zeros_like(parts)
    if options.share_prefix and sizes.shared is not None:
        shared += sizes.shared
    bounds, own = offsets_of(counts), aligned(parts - shared, options)
    positions = np.diff(offsets_of(own)[bounds])
    if options.algorithm == "bucket" and len(parts):  # There each part is as wide as the longest.
        positions[counts > 0] = (
            np.maximum.reduceat(own, bounds[:-1][counts > 0]) * counts[counts > 0]
        )
    over = _overlong(positions, sizes, options)
    most = min(options.max_sequences or capacity, capacity // options.align)
    if options.overlong != "drop" and counts.max(initial=0) > most:
        raise ValueError(
            f"a group of {counts.max():,} sequences cannot be separated, and a pack holds at most "
            f'{most:,}; raise max_sequences or max_length, or pass overlong="drop"'
        )
    over |= counts > most
    skips, lengths = (
        offsets_of(parts)[:-1] - np.repeat(offsets_of(parts)[bounds[:-1]], counts),
        parts.copy(),
    )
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
    skips, lengths = (skips + shared)[inside], (lengths - shared)[inside]
    return Items(rows, counts[rows], skips, lengths, int(over.sum()), shared[inside])


def _truncated(
    parts: np.ndarray, shared: np.ndarray, options: PackOptions
) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of an overlong group's sequences once it fits, and what each then shares."""

    def excess(limit: int) -> int:
        stored = np.maximum(1, np.minimum(parts, limit) - shared)
        return int(aligned(stored, options).sum()) - options.capacity

    if shared.any() and options.overlong == "truncate":
        limit = bisect.bisect_right(range(1, int(parts.max()) + 1), 0, key=excess)
        lengths = np.minimum(parts, limit)
        return lengths, np.minimum(shared, lengths - 1)
    # From the left, sequences go on beginning alike only if they all lose the same tokens.
    if shared.any() and (cut := excess(int(parts.max()))) < shared[1:].min():
        return parts - cut, np.maximum(0, shared - cut)
    return np.minimum(parts, _fair_limit(aligned(parts, options), options)), 0 * shared


def _fair_limit(positions: np.ndarray, options: PackOptions) -> int:
    """The length to cut a group's longest parts to, so that all fit. Short ones stay whole."""
    ascending = np.sort(positions)
    shares = (options.capacity - offsets_of(ascending)[:-1]) // np.arange(len(ascending), 0, -1)
    share = shares[0 if options.algorithm == "bucket" else np.argmax(shares < ascending)]
    return int(share // options.align * options.align)
