"""The order in which a source's pieces are read.

Picture the pieces end to end on a *line*: first one pass over the source in a random order, then a
second pass in another, and so on. One number, a position on that line, then says exactly what has
been read of the source.
"""

import base64
import functools
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..._common.chance import permutation, random_key
from ..._common.runs import offsets_of, ranges
from ..index.pieces import Cut
from ..index.source_index import SourceIndex


class Parts(NamedTuple):
    """The unread tokens of documents that `pack` has cut, and of which some tokens were read.

    Entry `i` is the tokens from `starts[i]` to `stops[i]` of the row `rows[i]`, which has
    `wholes[i]` tokens in all. A row may have several entries.
    """

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    wholes: np.ndarray

    @classmethod
    def joined(cls, many: Iterable["Parts"] = ()) -> "Parts":
        """All their entries, in the order of their rows and tokens."""
        entries = np.concatenate([np.zeros((4, 0), np.int64), *map(np.stack, many)], axis=1)
        return cls(*entries[:, np.lexsort(entries[1::-1])])

    def where(self, is_kept: np.ndarray, shift: int = 0) -> "Parts":
        """Some of the entries, with `shift` added to their rows."""
        rows, *others = (column[is_kept] for column in self)
        return Parts(rows + shift, *others)

    def shares(self, rows: int) -> np.ndarray:
        """For each of so many rows, the share of its tokens that these entries leave it."""
        shares = np.bincount(self.rows, (self.stops - self.starts) / self.wholes, rows)
        return np.where(shares, shares, 1.0)


class Remnant(NamedTuple):
    """The rows that a remix has left unread, of a stretch of a line that a begun chunk held.

    They take the place of whatever lies on the line from `start` to `stop`. That has been read, or
    is in a remnant too.
    """

    start: int
    stop: int
    origin: int  # Where the stretch begins, and
    end: int  # where it ends.
    rows: int  # That it has, after a transform.
    bits: str  # One for each of those, set if it is unread. Compressed, and in base 64.
    ranges: str = ""  # The `Parts` of those that are only partly unread, stored in the same way.

    @classmethod
    def of(
        cls, start: int, stop: int, span: tuple[int, int], is_unread: np.ndarray, parts: Parts
    ) -> "Remnant":
        ranges = _encoded(np.stack(parts).astype("<i4")) if len(parts.rows) else ""
        return cls(start, stop, *span, len(is_unread), _encoded(np.packbits(is_unread)), ranges)

    @property
    def is_unread(self) -> np.ndarray:
        return np.unpackbits(_decoded(self.bits, "u1"), count=self.rows).astype(bool)

    @property
    def parts(self) -> Parts:
        return Parts(*_decoded(self.ranges, "<i4").reshape(4, -1).astype(np.int64))

    def keeping(self, is_unread: np.ndarray) -> "Remnant":
        """The remnant with only these whole rows."""
        span = self.origin, self.end
        return Remnant.of(self.start, self.stop, span, is_unread, Parts.joined())

    def cut(self, start: int, stop: int, seed: str | None) -> Cut | None:
        """Its cut between two positions of the line, if it has one."""
        start, stop = max(start, self.start), min(stop, self.stop)
        key = None if seed is None else random_key(seed, "remnant", self.origin)
        size = self.stop - self.start
        return Cut(start - self.start, stop - self.start, size, key) if start < stop else None

    def rows_in(self, cut: Cut) -> np.ndarray:
        unread = np.flatnonzero(self.is_unread)
        return unread[cut.rows(np.ones_like(unread))]


def _encoded(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.tobytes())).decode()


def _decoded(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)) if text else b"", dtype)


class Slot(NamedTuple):
    """A piece, or a cut of one, as it lies on a line."""

    unit: int
    piece: int  # Within the unit.
    cut: Cut | None  # None is the whole piece.


class Line:
    """A source's pieces end to end, pass after pass.

    Unit `i` is `sizes[i]` long, in `counts[i]` pieces. With no `seed`, no pass is shuffled. Unless
    it `reshuffles`, every pass has the order of the first.
    """

    def __init__(
        self, sizes: np.ndarray, counts: np.ndarray, seed: str | None, reshuffles: bool = True
    ) -> None:
        self.length, self._reshuffles = int(sizes.sum()), reshuffles
        self._sizes, self._counts, self.seed = sizes, counts, seed
        self._first_piece = offsets_of(counts)
        self._pass = functools.lru_cache(2)(self._lay_out)

    @classmethod
    def of(cls, index: SourceIndex, seed: int | None, reshuffles: bool = True) -> "Line":
        key = None if seed is None else f"{seed}/{index.name}"
        return cls(index.sizes, index.units["pieces"], key, reshuffles)

    def slots(self, start: int, stop: int) -> Iterator[Slot]:
        """What lies between two positions, in order."""
        while start < stop:
            number, begin = divmod(start, self.length)
            end = min(self.length, begin + stop - start)
            if end - begin == self.length:  # The order of a whole pass is lost in the chunk's.
                yield from self._every_piece
            else:
                yield from self._within(number * self._reshuffles, begin, end)
            start += end - begin

    def nearest_edge(self, position: int) -> int:
        """The closest position that cuts no piece."""
        number, within = divmod(position, self.length)
        if not within:
            return position
        edges = self._pass(number * self._reshuffles)[1]
        after = int(edges.searchsorted(within))
        edge = min(map(int, edges[after - 1 : after + 1]), key=lambda edge: abs(edge - within))
        return number * self.length + edge

    @functools.cached_property
    def _every_piece(self) -> list[Slot]:
        counts = enumerate(self._counts.tolist())
        return [Slot(unit, piece, None) for unit, count in counts for piece in range(count)]

    def _within(self, number: int, begin: int, end: int) -> Iterator[Slot]:
        order, edges = self._pass(number)
        first = int(edges.searchsorted(begin, "right")) - 1
        last = int(edges.searchsorted(end))
        units, pieces = self._locate(order[first:last])
        spans = edges[first:last].tolist(), edges[first + 1 : last + 1].tolist()
        for unit, piece, low, high in zip(units.tolist(), pieces.tolist(), *spans, strict=True):
            cut = None
            if low < begin or end < high:
                key = None if self.seed is None else random_key(self.seed, number, unit, piece)
                cut = Cut(max(begin, low) - low, min(end, high) - low, high - low, key)
            yield Slot(unit, piece, cut)

    def _locate(self, pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        units = self._first_piece.searchsorted(pieces, "right") - 1
        return units, pieces - self._first_piece[units]

    def _lay_out(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of a pass in their order, and the edges between them."""
        count = int(self._first_piece[-1])
        if self.seed is None:
            order = np.arange(count)
        else:
            order = permutation(count, random_key(self.seed, number))
        sizes = np.repeat(self._sizes // self._counts, self._counts)
        sizes[ranges(self._first_piece[:-1], self._sizes % self._counts)] += 1
        edges = np.zeros(count + 1, np.int64)
        np.take(sizes, order, out=edges[1:], mode="clip")
        return order, np.cumsum(edges, out=edges)
