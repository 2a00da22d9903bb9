"""The order of a source's pieces and of a chunk's rows. Pure, and part of the stored format.

A source's pieces lie end to end on a *line*, in a new order in each pass, and the passes lie end
to end too. A position on that line says exactly what has been read.
"""

import base64
import functools
import hashlib
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._common.runs import offsets_of, ranges

_SLAB = 1 << 20  # Arrays of a number for each piece are worked on in parts, to bound the memory.


def random_key(*parts: object) -> int:
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def permutation(count: int, key: int) -> np.ndarray:
    """`range(count)` sorted by SplitMix64 hashes, since NumPy's streams may change."""
    bits = np.uint64(max(1, count - 1).bit_length())
    keyed = np.empty(count, np.uint64)
    for start in range(0, count, _SLAB):
        index = np.arange(start, min(count, start + _SLAB), dtype=np.uint64)
        mixed = index * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
        mixed = (mixed ^ mixed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ mixed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        keyed[start : start + _SLAB] = (mixed ^ mixed >> np.uint64(31)) >> bits << bits | index
    keyed.sort()
    keyed &= (np.uint64(1) << bits) - np.uint64(1)
    return keyed.view(np.int64)


class Cut(NamedTuple):
    """The stretch from `start` to `stop` of a piece that is `size` long."""

    start: int
    stop: int
    size: int
    key: int | None  # Of the order in which the piece's rows lie along it. None is their own.

    def rows(self, sizes: np.ndarray) -> np.ndarray:
        """The rows that begin in the stretch, if they take room in proportion to `sizes`."""
        order = np.arange(len(sizes)) if self.key is None else permutation(len(sizes), self.key)
        begins = offsets_of(sizes[order])
        edges = [-(-edge * int(begins[-1]) // self.size) for edge in (self.start, self.stop)]
        return np.sort(order[slice(*begins[:-1].searchsorted(edges))])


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

    @classmethod
    def of(cls, start: int, stop: int, origin: int, end: int, is_unread: np.ndarray) -> "Remnant":
        bits = base64.b64encode(zlib.compress(np.packbits(is_unread).tobytes())).decode()
        return cls(start, stop, origin, end, len(is_unread), bits)

    def cut(self, start: int, stop: int, seed: str | None) -> Cut | None:
        """Its part between two positions of the line, if it has one."""
        start, stop = max(start, self.start), min(stop, self.stop)
        key = None if seed is None else random_key(seed, "remnant", self.origin)
        size = self.stop - self.start
        return Cut(start - self.start, stop - self.start, size, key) if start < stop else None

    def rows_in(self, cut: Cut) -> np.ndarray:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.bits)), np.uint8)
        unread = np.flatnonzero(np.unpackbits(bits))
        return unread[cut.rows(np.ones_like(unread))]


class Stretch(NamedTuple):
    """A piece, or a part of one, as it lies on a line."""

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

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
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
    def _every_piece(self) -> list[Stretch]:
        counts = enumerate(self._counts.tolist())
        return [Stretch(unit, piece, None) for unit, count in counts for piece in range(count)]

    def _within(self, number: int, begin: int, end: int) -> Iterator[Stretch]:
        order, edges = self._pass(number)
        first, last = int(edges.searchsorted(begin, "right")) - 1, int(edges.searchsorted(end))
        units, pieces = self._locate(order[first:last])
        spans = edges[first:last].tolist(), edges[first + 1 : last + 1].tolist()
        for unit, piece, low, high in zip(units.tolist(), pieces.tolist(), *spans, strict=True):
            cut = None
            if low < begin or end < high:
                key = None if self.seed is None else random_key(self.seed, number, unit, piece)
                cut = Cut(max(begin, low) - low, min(end, high) - low, high - low, key)
            yield Stretch(unit, piece, cut)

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
