"""What all readers share.

A file consists of *units*, the least that its format can read by itself: a row group, a record
batch, or the whole file. A large unit counts as several *pieces* of equal size.
"""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from ..._arrow import empty_table
from .sizes import token_counts
from .types import RowError, concat, merge_schemas, normalize

UNKNOWN = -1
_END_BYTES = 1 << 14


class FileError(ValueError):
    """Its message names the file."""


@dataclass(frozen=True)
class File:
    filesystem: pafs.FileSystem
    path: str
    name: str  # As the user knows it.
    size: int
    mtime_ns: int | None
    content: bytes | None = field(default=None, repr=False)  # If it has been read whole.

    def open(self) -> pa.NativeFile:
        if self.content is not None:
            return pa.BufferReader(self.content)
        return self.filesystem.open_input_file(self.path)

    def loaded(self) -> "File":
        with self.reporting(), self.open() as raw:
            return replace(self, content=raw.read())

    @contextlib.contextmanager
    def reporting(self, place: str = "") -> Iterator[None]:
        """An error in this block names the file, and the `place` in it."""
        try:
            yield
        except FileError:
            raise
        except (OSError, EOFError, ValueError, pa.ArrowException) as error:
            raise FileError(": ".join(filter(None, (self.name, place, str(error))))) from error


class Wanted(NamedTuple):
    columns: tuple[str, ...] | None  # None is all.
    tokens: str  # The column of token ids, if there is one.
    # Of JSON, these columns stay JSON text: Arrow would give all objects the same keys and types.
    verbatim: tuple[str, ...] = ()

    def among(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.columns is None or name in self.columns]


class Unit(NamedTuple):
    number: int  # Tells its reader where it is.
    first_row: int
    rows: int  # Or UNKNOWN.
    nbytes: int  # About what it takes when decoded.
    tokens: int  # Or UNKNOWN. An empty sequence counts as one.


class Survey(NamedTuple):
    schema: pa.Schema
    units: list[Unit]


class Reader(ABC):
    seeks_within_units = False  # Whether a piece can be read without those before it.

    def __init__(self, file: File, wanted: Wanted) -> None:
        self.file, self.wanted = file, wanted

    @abstractmethod
    def survey(self) -> Survey:
        """The file's columns and units."""

    @abstractmethod
    def batches(self, unit: Unit, schema: pa.Schema) -> Iterator[pa.Table]:
        """The rows of a unit, a part at a time. `schema` is that of the file's whole source."""

    def tables(self) -> Iterator[pa.Table]:
        schema, units = self.survey()
        for unit in units:
            yield from self.batches(unit, schema)

    def count_pieces(self, unit: Unit, chunk_bytes: int) -> int:
        return min(unit.rows, -(-unit.nbytes // max(1, chunk_bytes // 2)))

    def first_rows(self, count: int) -> Sequence[int]:
        """The row at which each of the file's `count` pieces begins, if no survey can tell."""
        return ()

    def pieces(
        self, unit: Unit, count: int, wanted: Sequence[int], schema: pa.Schema
    ) -> Iterator[pa.Table]:
        """The `wanted` ones of a unit's `count` pieces, which ascend."""
        batches, batch, row = self.batches(unit, schema), pa.table({}), 0
        for piece in wanted:
            start, stop = (unit.rows * edge // count for edge in (piece, piece + 1))
            parts = []
            while row + len(batch) < stop:
                if row + len(batch) > start:
                    parts.append(batch.slice(max(0, start - row)))
                row, batch = row + len(batch), next(batches, None)
                if batch is None:
                    raise FileError(f"{self.file.name} has changed: it has fewer rows than it had")
            first = max(0, start - row)
            yield concat([*parts, batch.slice(first, stop - row - first)])

    def mark(self) -> bytes:
        """A hash that tells this file from others: of its ends, or of all if that is in memory."""
        file = self.file
        if file.content is not None:
            return hashlib.sha256(file.content).digest()[:16]
        with file.reporting(), file.open() as raw:
            head = raw.read(_END_BYTES)
            raw.seek(max(len(head), file.size - _END_BYTES))
            return hashlib.sha256(b"%d/%b%b" % (file.size, head, raw.read())).digest()[:16]

    def _checked(self, table: pa.Table, first_row: int) -> pa.Table:
        try:
            return normalize(
                table.select(self.wanted.among(table.column_names)), self.wanted.tokens
            )
        except RowError as error:
            raise ValueError(f"row {first_row + error.row}: {error}") from None

    def _survey_whole(self, tables: Iterable[tuple[pa.Table, int]]) -> Survey:
        """The file as one unit, from all its tables, each with the bytes that it took."""
        schema, rows, nbytes, tokens = pa.schema([]), 0, 0, 0
        for table, size in tables:
            with self.file.reporting():
                schema = merge_schemas([schema, table.schema])
            rows, nbytes = rows + len(table), nbytes + size
            counts = token_counts(table, self.wanted.tokens)
            tokens += len(table) if counts is None else int(counts.sum())
        if token_counts(empty_table(schema), self.wanted.tokens) is None:
            tokens = UNKNOWN
        return Survey(schema, [Unit(0, 0, rows, max(rows, nbytes), tokens)] if rows else [])
