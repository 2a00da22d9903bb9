"""Interleaving. The coordinator deals one stream, and each split picks its own rows from that.

The stream is a series of *rounds*: a `global_batch`, or else one row for each shard. Row `j` of a
round goes to shard `j % shards`. A shard that this leaves a row short repeats the round's last.
An epoch's last round may be short. The coordinator then pads it to a multiple of the shards.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ..._common.runs import ceil_div
from .layout import Layout
from .position import Position


@dataclass(frozen=True)
class Lanes:
    """Translates between the shards of an interleaved `layout` and the one stream.

    >>> lanes = Lanes(Layout(shards=3, remainder="pad", interleave=True, global_batch=4))
    >>> [lanes.pick(shard, first=0, rows=8)[0].tolist() for shard in range(3)]
    [[0, 3, 4, 7], [1, 3, 5, 7], [2, 3, 6, 7]]
    """

    layout: Layout

    @property
    def round_rows(self) -> int:
        return self.layout.global_batch or self.layout.shards

    @property
    def own_rows(self) -> int:
        """Of a round, for each shard."""
        return ceil_div(self.round_rows, self.layout.shards)

    def pick(self, shard: int, first: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """A shard's places among the stream's `rows` from `first` on, and which are its repeats."""
        size, shards = self.round_rows, self.layout.shards
        real = np.arange(shard, size, shards)
        in_round = np.r_[real, size - 1][: self.own_rows]
        places = (np.arange(-(first % size), rows, size)[:, None] + in_round).ravel()
        is_repeat = np.arange(len(places)) % self.own_rows == len(real)
        is_within = (places >= 0) & (places < rows)
        return places[is_within], is_repeat[is_within]

    def in_stream(self, rows: int, dealt: int | None = None) -> int:
        """The rows of the rounds that a shard has finished with so many of its own.

        The last round of the `dealt` rows may be short.
        """
        if dealt is not None and rows >= self.in_shard(dealt):
            return dealt
        return rows // self.own_rows * self.round_rows

    def in_shard(self, rows: int) -> int:
        """The rows that each shard has of so many rows of the stream."""
        rounds, rest = divmod(rows, self.round_rows)
        return rounds * self.own_rows + ceil_div(rest, self.layout.shards)

    @property
    def merged(self) -> Layout:
        """The layout of the one stream."""
        own = self.layout
        fixed = self.layout.rows_per_split and self.layout.fixed_rows
        lengths = own.epoch_rows, own.global_batch
        return _Merged(1, own.step_rows, own.remainder, fixed, True, *lengths, original=own)

    def merge(self, position: Position) -> Position:
        earlier, rows = position.consumed_under(self.layout)
        return Position(self.merged, self.in_stream(rows), earlier, position.frontier)

    def unmerge(self, position: Position) -> Position:
        return replace(position, layout=self.layout, rows=self.in_shard(position.rows))


@dataclass(frozen=True)
class _Merged(Layout):
    """One shard that stands for all those of the `original`."""

    original: Layout = field(kw_only=True)

    def share(self, rows: int) -> int:
        if not self.global_batch:
            return super().share(rows)
        rest = rows % self.global_batch
        return rows + min(-rest % self.original.shards, self.global_batch - rest)

    def __str__(self) -> str:
        return str(self.original)  # Messages speak of the user's layout.
