"""A *piece* is the least part of a file that is read by itself. A *cut* is some of its rows."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..._common.chance import permutation
from ..._common.runs import ceil_div, offsets_of
from ..formats.base import Unit
from .changes import KnownFile
from .holdout import Runs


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
        edges = [ceil_div(edge * int(begins[-1]), self.size) for edge in (self.start, self.stop)]
        return np.sort(order[slice(*begins[:-1].searchsorted(edges))])


class Piece(NamedTuple):
    """A piece of a unit, or a cut of one."""

    known: KnownFile
    unit: Unit
    total: int  # The unit's pieces.
    number: int  # This one among them.
    first_row: int  # Of the piece, in its file.
    cut: Cut | None
    held: Runs | None = None  # The file's held-out places, if the piece has rows of both parts.
    is_holdout: bool = False  # Whether those are the rows to keep, or the ones to leave out.


def read_together(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """The pieces in groups, so that a unit that must be read from its start is decoded once."""
    groups = defaultdict(list)
    for piece in pieces:
        own = piece.number if piece.known.reader.seeks_within_units else None
        groups[piece.known.file.name, piece.unit.number, own].append(piece)
    return list(groups.values())


def files_behind(pieces: Iterable[Piece]) -> list[str]:
    return [piece.known.file.name for piece in pieces]
