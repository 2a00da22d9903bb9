"""Says which rows of the stream each shard reads, if the shards go through the stream side by side.

That is so under `global_batch` and under `interleave`. The stream is then a series of *rounds*. A
round is one `global_batch`, or else one row for each shard. Each shard takes one contiguous slice
of a round, so it needs only the one or two blocks that hold that slice. A shard whose slice is a
row shorter than the others' repeats its last row as padding. An epoch's last round may be short.

The rows of a shard are its *lane*. The dealer sees only one stream, which it releases in whole
rounds, so a position in that stream holds for any number of shards.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from ..._common.runs import ceil_div
from .layout import Layout
from .position import Position


@dataclass(frozen=True)
class Lanes:
    """Translates between the shards of an interleaved `layout` and the one stream.

    >>> lanes = Lanes(Layout(shards=3, remainder="pad", interleave=True, global_batch=5))
    >>> [lanes.pick(shard, range(10), dealt=10)[0].tolist() for shard in range(3)]
    [[0, 1, 5, 6], [2, 3, 7, 8], [4, 4, 9, 9]]

    Rows are numbered from where the loop has begun. `dealt` is how many have been released so far,
    which is a whole number of rounds until the epoch's last.

    Attributes:
        in_turn: Row `j` of a round goes to shard `j % shards`, in place of slices. That is for
            `pack(balance=)`, which puts packs of like cost side by side: a slice could hold all the
            expensive ones.
    """

    layout: Layout
    in_turn: bool = False

    @property
    def round_rows(self) -> int:
        return self.layout.global_batch or self.layout.shards

    @property
    def own_rows(self) -> int:
        """The rows that each shard has of a full round, with any padding row."""
        return ceil_div(self.round_rows, self.layout.shards)

    def _real_rows(self, shard: int, size: int) -> range:
        """The shard's places in a round of `size` rows."""
        shards = self.layout.shards
        if self.in_turn:
            return range(shard, size, shards)
        each, extra = divmod(size, shards)
        start = shard * each + min(shard, extra)
        return range(start, start + each + (shard < extra))

    def _needed_rows(self, shard: int, size: int) -> range:
        """A shard that has no row of a round needs the round's last one as padding."""
        return self._real_rows(shard, size) or range(size - 1, size)

    def finder(self, shard: int, dealt: int) -> Callable[[int], int]:
        """A function from a row to the first that the shard needs from there on, or to `dealt`."""
        size = self.round_rows
        short = dealt - dealt % size  # Where the short round begins, if there is one.
        usual, last = self._needed_rows(shard, size), self._needed_rows(shard, dealt - short)
        first, final = usual[0], usual[-1]

        def next_row(row: int) -> int:
            start = row - row % size
            if row > start + final and start + size < short:  # The usual case: the next round.
                return start + size + first
            while start < dealt:
                own = usual if start < short else last
                if row <= start + own.start:
                    return start + own.start
                if row <= start + own[-1]:
                    return start + own[ceil_div(row - start - own.start, own.step)]
                start += size
            return dealt

        return next_row

    def pick(self, shard: int, rows: range, dealt: int) -> tuple[np.ndarray, np.ndarray]:
        """The shard's places among these consecutive `rows`, and which of them are padding."""
        size = self.round_rows
        short = dealt - dealt % size  # Where the short round begins, if there is one.
        starts = np.arange(rows.start - rows.start % size, min(rows.stop, short), size)
        places, is_padding = self._in_rounds(shard, starts, size)
        if rows.stop > short:
            last_places, last_padding = self._in_rounds(shard, np.array([short]), dealt - short)
            places, is_padding = np.r_[places, last_places], np.r_[is_padding, last_padding]
        within = slice(*places.searchsorted([rows.start, rows.stop]))
        return places[within] - rows.start, is_padding[within]

    def _in_rounds(
        self, shard: int, starts: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        needed, count = self._needed_rows(shard, size), ceil_div(size, self.layout.shards)
        offsets = np.arange(needed.start, needed.start + count * needed.step, needed.step)
        offsets[-1] = needed[-1]  # If that row is padding, it repeats the one before.
        is_padding = np.zeros((len(starts), count), bool)
        is_padding[:, len(self._real_rows(shard, size)) :] = True
        return (starts[:, None] + offsets).ravel(), is_padding.ravel()

    def in_stream(self, rows: int, dealt: int | None = None) -> int:
        """The rows of the rounds that a shard has finished once it has read so many of its own."""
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

    def __str__(self) -> str:
        return str(self.original)  # Messages speak of the user's layout.
