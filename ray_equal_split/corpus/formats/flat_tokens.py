"""Token ids end to end, as nanoGPT, llm.c, OLMo and NumPy write them. An end token ends a row."""

import functools
import io
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from . import limits
from .base import MOST_PIECE_BYTES, UNKNOWN, Survey, Unit
from .ranges import RangeReader
from .storage import FileError
from .tokens import TokenReader, source_to_write

_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By its magic number and version.
_LLM_C_HEADER_BYTES = 1024
_HEAD_BYTES = 4096
_LEAST_PIECE_BYTES = 1 << 16


class _TokenArray(NamedTuple):
    """Where in a file its tokens lie, their type, and how many there are."""

    offset: int  # Of the first token in the file.
    dtype: np.dtype
    length: int


def states_its_type(head: bytes) -> bool:
    """Whether a file that begins so has a header, as those of NumPy and llm.c do."""
    return head.startswith(npy.MAGIC_PREFIX) or _llm_c_type(head) is not None


def _llm_c_type(head: bytes) -> str | None:
    return _LLM_C_TYPES.get(struct.unpack_from("<ii", head)) if len(head) >= 12 else None


class FlatTokensReader(RangeReader, TokenReader):
    """The tokens after the file's last end token are a document too, since shards end anywhere."""

    def survey(self) -> Survey:
        array = self._array
        if not array.length:
            return Survey(self._schema(array.dtype), [])
        self._check_width(self._tokens(0, min(array.length, _HEAD_BYTES // array.dtype.itemsize)))
        if not len(self._up_to_end(0, _HEAD_BYTES)[1]):
            raise FileError(f"{self.file.name}: its {array.length:,} tokens have {self._no_end}")
        nbytes = array.length * array.dtype.itemsize
        return Survey(self._schema(array.dtype), [Unit(0, 0, UNKNOWN, nbytes, array.length)])

    def count_pieces(self, unit: Unit) -> int:
        # A piece also reads the ends of two documents that it does not own, so it should be large.
        least = min(self.wanted.chunk_bytes // 8, _LEAST_PIECE_BYTES)
        return -(-unit.nbytes // max(self.wanted.piece_bytes, least))

    def rows(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        return self.batches(unit, schema)  # Any bytes are tokens, so no damage can show.

    def rows_in(self, start: int, stop: int, schema: pa.Schema) -> pa.Table:
        tokens = np.frombuffer(self.fetch(start, stop)[1], self._array.dtype)
        return self._table(tokens, self._edges(tokens))

    def row_starts(self, start: int, stop: int) -> np.ndarray:
        first, content = self.fetch(start, stop)
        dtype = self._array.dtype
        return first + self._edges(np.frombuffer(content, dtype))[:-1] * dtype.itemsize

    def _edges(self, tokens: np.ndarray) -> np.ndarray:
        """Where each document starts among these tokens, and then their end."""
        ends = np.flatnonzero(tokens[:-1] == self.file.declared.end_token) + 1
        return np.r_[0, ends, len(tokens)] if len(tokens) else np.zeros(1, np.int64)

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        offset, dtype, count = self._array
        first, last = (
            min(max(0, -((offset - at) // dtype.itemsize)), count) for at in (start, stop)
        )
        if first == last:
            return stop, b""
        # The token before the range says whether a document starts with the range.
        tokens = self._tokens(max(0, first - 1), last)
        if first:
            is_end = tokens[:-1] == self.file.declared.end_token
            if not is_end.any():
                return stop, b""
            skipped = int(is_end.argmax())
            first, tokens = first + skipped, tokens[skipped + 1 :]
        parts = [tokens]
        if tokens[-1] != self.file.declared.end_token:
            parts += self._up_to_end(last, max(256, tokens.nbytes // 128))[0]
        return offset + first * dtype.itemsize, b"".join(part.data for part in parts)

    def _up_to_end(self, first: int, nbytes: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The tokens from `first` through the next end token, and that token if there is one.

        It reads `nbytes` at first, and then ever more.
        """
        _, dtype, count = self._array
        parts, at, ends = [], first, np.zeros(0, np.int64)
        while at < count and not len(ends):
            if (at - first) * dtype.itemsize > limits.MOST_ROW_BYTES:
                raise FileError(
                    f"{self.file.name}: the {limits.MOST_ROW_BYTES >> 20} MB after token "
                    f"{first:,}, which are the limit for a document, have {self._no_end}"
                )
            tokens = self._tokens(at, min(count, at + nbytes // dtype.itemsize))
            ends = np.flatnonzero(tokens == self.file.declared.end_token)[:1]
            parts.append(tokens[: ends[0] + 1] if len(ends) else tokens)
            at, nbytes = at + len(tokens), min(nbytes * 3 // 2, MOST_PIECE_BYTES)
        return parts, ends

    def _tokens(self, first: int, stop: int) -> np.ndarray:
        offset, dtype, _ = self._array
        return self._numbers(self.file, offset, dtype, first, stop)

    @property
    def _no_end(self) -> str:
        return (
            f"no end token {self.file.declared.end_token}, read as {self._array.dtype.name}; check "
            "end_token= and dtype="
        )

    def _check_width(self, head: np.ndarray) -> None:
        """Tokens that are read at half their width still have end tokens, so nothing would fail."""
        low, high = head[::2], head[1::2]
        if len(high) >= 64 and head.itemsize > 1 and high.max() < 8 < np.median(low):
            self.doubts.append(
                f"{self.file.name}: every second token is 0 or nearly so, as when ids of "
                f"{16 * head.itemsize} bits are read as {head.dtype.name}; check dtype="
            )

    @functools.cached_property
    def _array(self) -> _TokenArray:
        """Where the tokens lie and which type they have, by the header or else by the user."""
        file, declared = self.file, self.file.declared
        with file.reporting(), file.open() as raw:
            head = raw.read(12)
            offset, stated, count = _header(head + raw.read(_HEAD_BYTES * states_its_type(head)))
            if not (stated or declared.dtype) or declared.end_token is None:
                missing = "where its documents end" if stated or declared.dtype else "its type"
                way_out = source_to_write(
                    file, dtype=None if stated else declared.dtype or "uint16"
                )
                raise ValueError(f"the file does not state {missing}. {way_out}")
            dtype: np.dtype[Any] = np.dtype(stated or declared.dtype)
            if dtype.kind not in "iu" or not dtype.isnative:
                raise ValueError(f"it holds {dtype}, and token ids are little-endian integers")
            if declared.dtype and dtype != declared.dtype:
                raise ValueError(f"it states the type {dtype}; leave out dtype={declared.dtype!r}")
            if declared.end_token > np.iinfo(dtype).max:
                raise ValueError(f"its type {dtype} cannot hold end_token={declared.end_token}")
            found, rest = divmod(file.size - offset, dtype.itemsize)
            if count is not None and (found, rest) != (count, 0):
                raise ValueError(
                    f"it is cut short or has grown: it holds {max(0, found):,} tokens, and its "
                    f"header says {count:,}"
                )
            if rest:
                raise ValueError(
                    f"its {file.size:,} bytes are no whole number of {dtype} tokens, so it is cut "
                    "short, or dtype= is wrong"
                )
        return _TokenArray(offset, dtype, found)


def _header(head: bytes) -> tuple[int, str | None, int | None]:
    """A header's size, and the type and number of tokens that it states."""
    if dtype := _llm_c_type(head):
        return _LLM_C_HEADER_BYTES, dtype, struct.unpack_from("<i", head, 8)[0]
    if not head.startswith(npy.MAGIC_PREFIX):
        return 0, None, None
    stream = io.BytesIO(head)
    major, _ = npy.read_magic(stream)
    read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    shape, is_by_column, kind = read(stream)
    if is_by_column and len(shape) > 1:
        raise ValueError("the array is stored column by column; save np.ascontiguousarray of it")
    return stream.tell(), kind.str, math.prod(shape)
