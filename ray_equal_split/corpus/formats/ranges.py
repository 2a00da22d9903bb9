"""Reads by byte ranges the formats in which any byte leads to a row: lines, and flat tokens."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

from ..._common.runs import ceil_div, nth_share
from .base import Reader, Unit
from .text import BATCH_CHARS

Rows = TypeVar("Rows")


class RangeReader(Reader, Generic[Rows]):
    """The file is one unit. A piece is a range of its bytes, and holds the rows that start in it.

    Nothing says how many rows come before a piece, so a row's place is the byte at which it starts.
    """

    seeks_within_units = True
    _latest: tuple[tuple[int, int], Rows] | None = None

    @abstractmethod
    def rows_in(self, start: int, stop: int, schema: pa.Schema) -> pa.Table:
        """The rows that start in a range of bytes."""

    @abstractmethod
    def row_starts(self, start: int, stop: int) -> np.ndarray:
        """The byte at which each of those rows starts."""

    @abstractmethod
    def _fetch(self, start: int, stop: int) -> Rows:
        """Those rows as the file has them, and where they lie."""

    def fetch(self, start: int, stop: int) -> Rows:
        """`_fetch`, with the latest result kept: a holdout asks for a piece's rows and places."""
        latest = self._latest
        if latest is None or latest[0] != (start, stop):
            latest = self._latest = (start, stop), self._fetch(start, stop)
        return latest[1]

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        tables = (self.rows_in(start, stop, schema) for start, stop in self._batches())
        return (table for table in tables if len(table))

    def count_pieces(self, unit: Unit) -> int:
        return ceil_div(unit.nbytes, self.wanted.piece_bytes)

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        return (self.rows_in(*self._range(piece, count), schema) for piece in wanted)

    def places(self, unit: Unit, count: int, piece: int) -> np.ndarray:
        return self.row_starts(*self._range(piece, count))

    def first_rows(self, count: int) -> Sequence[int]:
        rows = (len(self.row_starts(*self._range(piece, count))) for piece in range(count - 1))
        return list(accumulate(rows, initial=0))

    def _range(self, piece: int, count: int) -> tuple[int, int]:
        return nth_share(self.file.size, piece, count)

    def _batches(self) -> list[tuple[int, int]]:
        return [(start, start + BATCH_CHARS) for start in range(0, self.file.size, BATCH_CHARS)]
