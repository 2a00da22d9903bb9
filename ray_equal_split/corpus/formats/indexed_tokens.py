"""Token ids with an index of their documents beside them: Megatron's files, and datatrove's."""

import functools
import struct
from abc import abstractmethod
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..._common.chance import digest
from ..._common.runs import offsets_of
from ..files.file import File
from ..files.stores import FileError
from . import limits
from .base import Survey, Unit, hash_ends
from .tokens import TokenReader

_SLAB = 1 << 18  # So many entries of an index are in memory at a time.
_I32, _I64 = np.dtype("<i4"), np.dtype("<i8")

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # Magic, version, type, sequences, document bounds.
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _Contents(NamedTuple):
    """What an index says of its token file as a whole."""

    dtype: np.dtype
    documents: int
    sequences: int  # A document consists of some number of them.
    has_bounds: bool = True  # Whether the index says which.


class IndexedTokensReader(TokenReader):
    """A unit is a run of documents of about `piece_bytes`, which takes one read of the tokens."""

    @property
    @abstractmethod
    def _contents(self) -> _Contents: ...

    @abstractmethod
    def _edges(self, first: int, stop: int, check: bool = False) -> np.ndarray:
        """The token at which each of these documents starts, and then where the last one ends.

        With `check`, it also reads what the index says twice, and compares.
        """

    @property
    def _index(self) -> File:
        assert self.file.index
        return self.file.index

    @property
    def _dtype(self) -> np.dtype:
        return self._contents.dtype

    @property
    def _count(self) -> int:
        return self.file.size // self._dtype.itemsize

    def mark(self) -> bytes:
        return digest(hash_ends(self.file) + hash_ends(self._index))

    def survey(self) -> Survey:
        """One pass over the index, a slab at a time. No token is read."""
        dtype, documents, sequences, _ = self._contents
        width, units, end = dtype.itemsize, list[Unit](), 0
        step = max(1, _SLAB * documents // max(1, sequences, documents))
        for first in range(0, documents, step):
            edges = self._edges(first, min(documents, first + step), check=True)
            lengths = np.diff(edges)
            if edges[0] != end or lengths.min() < 0:
                raise self._misfit(f"the documents from number {first:,} on are not end to end")
            if (end := int(edges[-1])) * width > self.file.size:
                raise self._misfit(f"it needs {end * width:,} bytes or more")
            if lengths.max() * width > limits.MOST_ROW_BYTES:
                raise FileError(f"{self.file.name}: {limits.too_long_document('split it')}")
            pieces = (edges[:-1] - edges[0]) * width // self.wanted.piece_bytes
            cuts = np.r_[0, np.flatnonzero(np.diff(pieces)) + 1, len(lengths)]
            counted = offsets_of(np.maximum(1, lengths))[cuts].tolist()
            for (start, stop), (before, after) in zip(
                pairwise(cuts.tolist()), pairwise(counted), strict=True
            ):
                row, tokens = first + start, after - before
                units.append(Unit(row, row, stop - start, tokens * self._bytes_per_token, tokens))
        if end * width != self.file.size:
            raise self._misfit(f"its documents take {end * width:,} bytes")
        return Survey(self._schema(), units)

    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        edges = self._edges(unit.first_row, unit.first_row + unit.rows)
        tokens = self._numbers(self.file, 0, self._dtype, int(edges[0]), int(edges[-1]))
        yield self._table(tokens, edges)

    def _misfit(self, cause: str) -> FileError:
        return FileError(
            f"{self._index.name} does not fit {self.file.name}, which has {self.file.size:,} "
            f"bytes: {cause}. One of them is cut short or damaged, or they are from different runs"
        )


class MegatronReader(IndexedTokensReader):
    """A `.bin` with its `.idx`, as Megatron-LM, NeMo and GPT-NeoX write them.

    After its header the index has each sequence's length, each one's offset in bytes, the sequence
    at which each document starts, and sometimes a byte for each sequence that gives its modality.
    """

    @functools.cached_property
    def _contents(self) -> _Contents:
        index = self._index
        with index.reporting(), index.open() as raw:
            head = raw.read(_MEGATRON_HEADER.size)
            if len(head) < _MEGATRON_HEADER.size or not head.startswith(_MEGATRON_MAGIC):
                raise ValueError("it is cut short, or no index of Megatron's memory-mapped kind")
            _, version, code, sequences, bounds = _MEGATRON_HEADER.unpack(head)
            if version != 1:
                raise ValueError(f"it has version {version}, and only version 1 is known")
            if code not in _MEGATRON_TYPES:
                kind = "floats" if code in (6, 7) else f"the unknown type {code}"
                raise ValueError(f"it describes {kind}, and token ids are integers")
            size = len(head) + 12 * sequences + 8 * bounds
            if index.size not in (size, size + sequences):
                raise ValueError(
                    f"it is cut short or damaged: it has {index.size:,} bytes, and its header "
                    f"calls for {size:,}"
                )
        # GPT-NeoX's merge_datasets.py lists no documents. Each sequence is then one.
        documents = bounds - 1 if bounds > 1 else sequences
        return _Contents(np.dtype(_MEGATRON_TYPES[code]), documents, sequences, bounds > 1)

    def _edges(self, first: int, stop: int, check: bool = False) -> np.ndarray:
        (dtype, _, sequences, has_bounds), index = self._contents, self._index
        lengths_at = _MEGATRON_HEADER.size
        offsets_at = lengths_at + 4 * sequences
        bounds_at = lengths_at + 12 * sequences
        bounds = np.arange(first, stop + 1)
        if has_bounds:
            bounds = self._numbers(index, bounds_at, _I64, first, stop + 1)
        low, high = int(bounds[0]), int(bounds[-1])
        if low < 0 or high > sequences or (np.diff(bounds) < 0).any():
            raise self._misfit(f"the documents from number {first:,} on have impossible bounds")
        if low == sequences:  # Only empty documents are left.
            return np.full(len(bounds), self.file.size // dtype.itemsize)
        lengths = self._numbers(index, lengths_at, _I32, low, high)
        offsets = self._numbers(index, offsets_at, _I64, low, max(low + 1, high * check))
        starts = offsets[0] // dtype.itemsize + offsets_of(lengths)
        if (starts[: len(offsets)] * dtype.itemsize != offsets).any() or lengths.min(initial=0) < 0:
            raise self._misfit(f"the lengths and offsets from sequence {low:,} on disagree")
        return starts[bounds - low]


class DatatroveReader(IndexedTokensReader):
    """A `.ds` with its `.ds.index`, which has the token at which each document ends."""

    @functools.cached_property
    def _contents(self) -> _Contents:
        """The last of those is the number of tokens, so the file's size gives their type."""
        documents, rest = divmod(self._index.size, _I64.itemsize)
        tokens = int(self._edges(documents, documents)[0])
        if rest or self.file.size not in (2 * tokens, 4 * tokens):
            raise self._misfit(f"it counts {tokens:,} tokens, which take 2 or 4 bytes each")
        dtype = np.dtype("<u2" if self.file.size == 2 * tokens else "<u4")
        return _Contents(dtype, documents, documents)

    def survey(self) -> Survey:
        # A file that is cut exactly in half, or its index, would pass for one of another type.
        width = self._contents.dtype.itemsize
        if metadata := self.file.beside(".metadata"):
            first_line = (metadata.loaded().content or b"").partition(b"\n")[0]
            stated = first_line.rpartition(b"|")[2].strip()
            if stated.isdigit() and int(stated) != width and self.file.size:
                raise self._misfit(f"{metadata.name} says that a token takes {int(stated)} bytes")
        return super().survey()

    def _edges(self, first: int, stop: int, check: bool = False) -> np.ndarray:
        ends = self._numbers(self._index, 0, _I64, max(0, first - 1), stop)
        return ends if first else np.r_[0, ends]
