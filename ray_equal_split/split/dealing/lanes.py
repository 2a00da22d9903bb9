"""Interleaving. The coordinator deals one stream, and each split picks its own rows from that.

The stream is a series of *rounds*: a `global_batch`, or else one row for each shard. Row `j` of a
round goes to shard `j % shards`. A shard that this leaves a row short repeats the round's last.
"""

from dataclasses import dataclass, replace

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

    def in_stream(self, rows: int) -> int:
        """The rows of the rounds that a shard has finished with so many of its own."""
        return rows // self.own_rows * self.round_rows

    def in_shard(self, rows: int) -> int:
        return rows // self.round_rows * self.own_rows

    @property
    def merged(self) -> Layout:
        """The layout of the one stream."""
        own = self.layout
        fixed = self.layout.rows_per_split and self.layout.fixed_rows
        return _Merged(1, own.step_rows, own.remainder, fixed, True, own.epoch_rows, name=str(own))

    def merge(self, position: Position) -> Position:
        earlier, rows = position.consumed_under(self.layout)
        return Position(self.merged, self.in_stream(rows), earlier, position.frontier)

    def unmerge(self, position: Position) -> Position:
        return replace(position, layout=self.layout, rows=self.in_shard(position.rows))


@dataclass(frozen=True)
class _Merged(Layout):
    name: str = ""  # Messages speak of the user's layout.

    def __str__(self) -> str:
        return self.name
