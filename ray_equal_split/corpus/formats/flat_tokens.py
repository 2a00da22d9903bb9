"""Token ids end to end, as nanoGPT, llm.c, OLMo, Dolma and NumPy write them."""

import functools
import zlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ..._common.chance import digest
from ..._common.runs import ceil_div
from ..files.stores import FileError
from . import limits
from .base import MOST_PIECE_BYTES, UNKNOWN, Survey, Unit
from .ranges import RangeReader
from .token_arrays import HEAD_BYTES, TokenArray, array_in
from .tokens import TokenReader

_LEAST_PIECE_BYTES = 1 << 16

Documents = tuple[np.ndarray, np.ndarray]  # Their tokens, and their edges among the file's tokens.


class FlatTokensReader(RangeReader[Documents], TokenReader):
    """A document begins with a start token, or after an end token. Shards may end anywhere."""

    def survey(self) -> Survey:
        if not self._count:
            return Survey(self._schema(), [])
        self._check_layout()
        nbytes = self._count * self._bytes_per_token
        return Survey(self._schema(), [Unit(0, 0, UNKNOWN, nbytes, self._count)])

    def mark(self) -> bytes:
        """A file whose header makes its end token a start token has other rows than without."""
        mark = super().mark()
        is_turned = self._array.start_token == self.file.declared.end_token != self._array.end_token
        return digest(mark) if is_turned else mark

    def count_pieces(self, unit: Unit) -> int:
        # A piece also reads the ends of two documents that it does not own, so it should be large.
        least = min(self.wanted.chunk_bytes // 8, _LEAST_PIECE_BYTES)
        return ceil_div(unit.nbytes, max(self.wanted.piece_bytes, least))

    def rows(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return self.batches(unit, schema)  # Any bytes are tokens, so no damage can show.

    def rows_in(self, start: int, stop: int, schema: pa.Schema) -> pa.Table:
        return self._table(*self.fetch(start, stop))

    def row_starts(self, start: int, stop: int) -> np.ndarray:
        return self._array.offset + self.fetch(start, stop)[1][:-1] * self._dtype.itemsize

    @functools.cached_property
    def _array(self) -> TokenArray:
        with self.file.reporting():
            return array_in(self.file)

    @property
    def _dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def _count(self) -> int:
        return self._array.length

    def _token_at(self, byte: int) -> int:
        """The first token that begins at this byte of the file, or after it."""
        return min(max(0, -((self._array.offset - byte) // self._dtype.itemsize)), self._count)

    def _tokens(self, first: int, stop: int) -> np.ndarray:
        return self._numbers(self.file, self._array.offset, self._dtype, first, stop)

    def _fetch(self, start: int, stop: int) -> Documents:
        first, at = self._token_at(start), self._token_at(stop)
        tokens, starts = self._window(first, at)
        if not len(starts):
            return tokens[:0], np.array([at])
        parts, later = [tokens[starts[0] - first :]], starts[:0]
        step = max(256, tokens.nbytes // 128) // tokens.itemsize
        while at < self._count and not len(later):  # The rest of the last document.
            if (at - starts[-1]) * tokens.itemsize > limits.MOST_ROW_BYTES:
                raise FileError(
                    f"{self.file.name}: the {limits.MOST_ROW_BYTES >> 20} MB after token "
                    f"{starts[-1]:,}, which are the limit for a document, have {self._no_edge}"
                )
            more, later = self._window(at, min(self._count, at + step))
            parts.append(more[: later[0] - at] if len(later) else more)
            at += len(parts[-1])
            step = min(step * 3 // 2, MOST_PIECE_BYTES // tokens.itemsize)
        return np.concatenate(parts), np.r_[starts, at]

    def _window(self, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Some tokens, and where in the file those lie that begin a document."""
        low, array = max(0, first - 1), self._array
        tokens = self._tokens(low, min(self._count, stop + 1))  # With a neighbour on each side.
        begins = tokens == array.start_token
        if array.start_token == array.end_token:  # Of two in a row, the first ends a document.
            begins &= ~np.r_[begins[1:], True]
        else:
            begins[1:] |= tokens[:-1] == array.end_token
        begins[:1] |= not first
        own = slice(first - low, stop - low)
        return tokens[own], first + np.flatnonzero(begins[own])

    def _check_layout(self) -> None:
        """A wrong type or token would give wrong documents, and no error."""
        array = self._array
        head = self._tokens(0, min(self._count, HEAD_BYTES // self._dtype.itemsize))
        low, high = head[::2], head[1::2]
        is_halved = len(high) >= 64 and head.itemsize == 2 and high.max() < 8 < np.median(low)
        if is_halved and not array.offset:
            raise FileError(
                f"{self.file.name}: every second token is 0 or nearly so, as when ids of 32 bits "
                f"are read as {head.dtype.name}; pass dtype='uint32'"
            )
        # A smaller file may be the rest of a document that began in the one before it.
        if self.file.is_largest:
            tokens, _ = self._fetch(0, array.offset + 1)
            has_edge = tokens[0] == array.start_token or tokens[-1] == array.end_token
            if len(tokens) == self._count and not has_edge:
                raise FileError(
                    f"{self.file.name}: its {self._count:,} tokens have {self._no_edge}"
                )

    @property
    def _no_edge(self) -> str:
        array = self._array
        name = "start" if array.end_token < 0 else "end"
        token = array.start_token if array.end_token < 0 else array.end_token
        return (
            f"no {name} token {token}, read as {array.dtype.name}; check {name}_token= and dtype="
        )


class BoundedTokensReader(FlatTokensReader):
    """Flat tokens with Dolma's `.csv.gz`, whose rows begin with a document's start and end.

    That file can only be read whole. So the survey notes a checksum of each piece's bounds, and a
    piece whose end tokens give those bounds is read without it.
    """

    def survey(self) -> Survey:
        schema, units = super().survey()
        for unit in units:
            count = self.count_pieces(unit)
            self.notes = np.array([self._note(*self._range(n, count)) for n in range(count)])
        return Survey(schema, units)

    @functools.cached_property
    def _array(self) -> TokenArray:
        # The number of tokens gives their type, unless a note has it.
        count = int(self._bounds[-1] if self.notes is None else self.notes[-1, 3])
        with self.file.reporting():
            return array_in(self.file, count)

    @functools.cached_property
    def _bounds(self) -> np.ndarray:
        index = self.file.index
        assert index
        options = {
            "read_options": pa.csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            "parse_options": pa.csv.ParseOptions(newlines_in_values=True),
            "convert_options": pa.csv.ConvertOptions(
                include_columns=["f0", "f1"], column_types={"f0": pa.int64(), "f1": pa.int64()}
            ),
        }
        with index.reporting(f"the bounds of {self.file.name}"), index.open() as raw:
            stream = pa.CompressedInputStream(pa.BufferedInputStream(raw, 4 << 20), "gzip")
            starts, ends = (c.to_numpy() for c in pa.csv.read_csv(stream, **options).columns)
            if (starts != np.r_[0, ends[:-1]]).any() or (ends < starts).any():
                raise ValueError("its documents are not end to end")
        return np.unique(np.r_[0, ends])

    def _check_layout(self) -> None:
        if self._bounds[-1] != self._count:
            raise FileError(
                f"{self.file.name} has {self._count:,} tokens of the type {self._dtype.name}, and "
                f"the bounds beside it end at {self._bounds[-1]:,}; check dtype="
            )
        if np.diff(self._bounds).max() * self._dtype.itemsize > limits.MOST_ROW_BYTES:
            raise FileError(f"{self.file.name}: {limits.too_long_document('split it')}")

    def _edges(self, start: int, stop: int) -> np.ndarray:
        first, last = self._bounds.searchsorted([self._token_at(start), self._token_at(stop)])
        return self._bounds[first : last + 1]

    def _note(self, start: int, stop: int) -> list[int]:
        """A range of bytes, its documents' first and last edge, and a checksum of all edges."""
        edges = self._edges(start, stop)
        return [start, stop, int(edges[0]), int(edges[-1]), zlib.crc32(edges.astype("<i8").data)]

    def _fetch(self, start: int, stop: int) -> Documents:
        notes = [] if self.notes is None else self.notes[self.notes[:, 0] == start].tolist()
        note = notes[0] if notes and notes[0][1] == stop else self._note(start, stop)
        first, last, checksum = note[2:]
        tokens = self._tokens(first, last)
        edges = first + np.r_[0, np.flatnonzero(tokens == tokens[-1:]) + 1]
        is_right = zlib.crc32(edges.astype("<i8").data) == checksum
        return tokens, edges if is_right else self._edges(start, stop)
